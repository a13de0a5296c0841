package clustertest

import (
	"crypto/sha1"
	"fmt"
	"slices"
	"strings"
)

// A transaction is what a node must know of the commands queued since MULTI.
// miniredis holds the commands themselves.
type transaction struct {
	names   []string
	keys    []string
	refused bool // one was not queued, so EXEC must fail
}

// execute writes the reply to cmd. It needs Cluster.mu, as does all it calls.
func (s *session) execute(cmd command) {
	defer func() {
		// ASKING lasts for one command, or to the end of a MULTI that follows it.
		s.asking = s.asking && (cmd.name() == "ASKING" || s.tx != nil)
	}()

	if answer := s.ownAnswer(cmd); answer != nil {
		if s.tx != nil {
			s.refuse("ERR clustertest does not support " + cmd.name() + " inside MULTI")
			return
		}
		s.node.commands[cmd.name()]++
		answer()
		return
	}
	if !s.cluster.store.knows(cmd.name()) {
		s.refuse(fmt.Sprintf("ERR unknown command '%s'", strings.ToLower(cmd.name())))
		return
	}
	if refusal := s.route(cmd.keys()); refusal != "" {
		s.refuse(refusal)
		return
	}

	if s.tx != nil {
		s.executeInTransaction(cmd)
	} else if timeout, blocks := cmd.blockingTimeout(); blocks {
		s.executeBlocking(cmd, timeout)
	} else {
		s.node.commands[cmd.name()]++
		s.forward(cmd)
		if cmd.name() == "MULTI" && s.replyError() == "" {
			s.tx = &transaction{}
		}
	}
}

func (s *session) executeInTransaction(cmd command) {
	tx := s.tx
	switch cmd.name() {
	case "EXEC":
		s.commit()
	case "DISCARD":
		s.node.commands["DISCARD"]++
		s.discard()
		s.peer.WriteOK()
	case "MULTI", "WATCH":
		s.forward(cmd) // an error that leaves the transaction as it is
	default:
		s.forward(cmd)
		tx.refused = tx.refused || s.replyError() != ""
		tx.names = append(tx.names, cmd.name())
		tx.keys = append(tx.keys, cmd.keys()...)
	}
}

// commit routes the queued keys again, and together: their slots may differ,
// or have moved since they were queued.
func (s *session) commit() {
	refusal := s.route(s.tx.keys)
	if refusal == "" && s.tx.refused {
		refusal = "EXECABORT Transaction discarded because of previous errors."
	}
	if refusal != "" {
		s.discard()
		s.peer.WriteError(refusal)
		return
	}
	s.forward(command{"EXEC"})
	s.node.commands["EXEC"]++
	if s.peer.Flush(); !s.out.repliedNull() { // null: a watched key changed, and nothing ran
		for _, name := range s.tx.names {
			s.node.commands[name]++
		}
	}
	s.tx = nil
}

func (s *session) discard() {
	s.cluster.store.runSilently(s.peer, "DISCARD")
	s.tx = nil
}

func (s *session) route(keys []string) string {
	return s.cluster.route(s.node.index, keys, s.asking)
}

func (s *session) refuse(reply string) {
	if s.tx != nil {
		s.tx.refused = true
	}
	s.peer.WriteError(reply)
}

// ownAnswer returns what answers cmd in miniredis's place, or nil.
func (s *session) ownAnswer(cmd command) func() {
	switch name := cmd.name(); {
	case name == "CLUSTER":
		return func() { s.answerCluster(cmd) }
	case name == "ASKING":
		return func() {
			s.asking = true
			s.peer.WriteOK()
		}
	case name == "SCRIPT" && cmd.subcommand() == "FLUSH":
		return func() {
			clear(s.node.scripts)
			s.peer.WriteOK()
		}
	case name == "READONLY", name == "READWRITE", name == "SELECT" && cmd.subcommand() == "0":
		return s.peer.WriteOK
	case cmd.leavesDatabase():
		return func() { s.peer.WriteError("ERR " + name + " is not allowed in cluster mode") }
	}
	return nil
}

// leavesDatabase reports whether c names another database, which in the store
// would be another node.
func (c command) leavesDatabase() bool {
	switch c.name() {
	case "SELECT", "SWAPDB", "MOVE":
		return true
	case "COPY":
		db := after(span(c, 3, len(c)), "DB")
		return len(db) > 0 && db[0] != "0"
	}
	return false
}

// forward has miniredis answer cmd, confined to what belongs to this node.
func (s *session) forward(cmd command) {
	switch name, sub := cmd.name(), cmd.subcommand; {
	case name == "FLUSHALL":
		cmd[0] = "FLUSHDB"
	case name == "COPY":
		if db := after(span(cmd, 3, len(cmd)), "DB"); len(db) > 0 {
			db[0] = fmt.Sprint(s.node.index)
		}
	case name == "EVAL", name == "EVAL_RO":
		s.learnScripts(span(cmd, 1, 1))
	case name == "SCRIPT" && sub() == "LOAD":
		s.learnScripts(span(cmd, 2, 1))
	case name == "EVALSHA", name == "EVALSHA_RO":
		s.hideUnknownScripts(span(cmd, 1, 1))
	case name == "SCRIPT" && sub() == "EXISTS":
		s.hideUnknownScripts(cmd[2:])
	}
	s.cluster.store.runScreened(s.peer, cmd, s.screenScriptCall)
}

func (s *session) learnScripts(sources []string) {
	for _, source := range sources {
		s.node.scripts[fmt.Sprintf("%x", sha1.Sum([]byte(source)))] = true
	}
}

// hideUnknownScripts overwrites the digests of scripts that only other nodes
// have been sent, since the store has one script cache for all.
func (s *session) hideUnknownScripts(digests []string) {
	for i, digest := range digests {
		if digests[i] = strings.ToLower(digest); !s.node.scripts[digests[i]] {
			digests[i] = "unknown"
		}
	}
}

// screenScriptCall counts a command that a script calls, or refuses it.
func (s *session) screenScriptCall(cmd command) (refusal string) {
	if cmd.leavesDatabase() || cmd.name() == "FLUSHALL" {
		return "ERR clustertest does not support " + cmd.name() + " inside a script"
	}
	if slices.ContainsFunc(cmd.keys(), func(key string) bool { return !s.cluster.mayHold(s.node.index, key) }) {
		return "ERR Script attempted to access a non local key in a cluster node"
	}
	s.node.commands[cmd.name()]++
	return ""
}
