package clustertest

import (
	"crypto/sha1"
	"fmt"
	"slices"
	"strings"

	"github.com/alicebob/miniredis/v2/server"
)

// execute writes the reply to cmd. It needs Cluster.mu, as does all it calls.
func (s *session) execute(cmd command) {
	defer func() {
		// ASKING lasts for one command, or to the end of a MULTI that follows it.
		s.asking = s.asking && (cmd.name() == "ASKING" || s.tx != nil)
	}()

	if refusal := s.admit(cmd); refusal != "" {
		s.refuse(refusal)
		return
	}
	if s.tx != nil {
		s.executeInTransaction(cmd)
		return
	}
	s.loseReplyIfDue(cmd)
	if timeout, blocks := cmd.blockingTimeout(); blocks {
		s.executeBlocking(cmd, timeout)
		return
	}
	s.run(cmd)
	if cmd.name() == "MULTI" && s.replyError() == "" {
		s.tx = &transaction{}
	}
}

// admit returns the error with which the node refuses cmd, or "".
func (s *session) admit(cmd command) string {
	if s.ownAnswer(cmd) == nil {
		if !s.cluster.store.knows(cmd.name()) {
			return fmt.Sprintf("ERR unknown command '%s'", strings.ToLower(cmd.name()))
		}
		if refusal := s.route(cmd.keys(), cmd); refusal != "" {
			return refusal
		}
	}
	return s.node.takeRefusal(cmd)
}

// run answers an admitted command without waiting.
func (s *session) run(cmd command) {
	s.node.commands[cmd.name()]++
	if answer := s.ownAnswer(cmd); answer != nil {
		answer()
	} else if _, blocks := cmd.blockingTimeout(); blocks {
		s.peer.WriteRaw(s.try(cmd))
	} else {
		s.forward(cmd)
	}
}

// route returns the error with which the node refuses commands on keys, or "".
func (s *session) route(keys []string, commands ...command) string {
	if s.node.primary != nil {
		writes := slices.ContainsFunc(commands, func(c command) bool {
			return s.writes(c) && !strings.HasPrefix(c.name(), "EVAL") // a script is refused when it comes to write
		})
		return s.routeOnReplica(keys, !writes)
	}
	return s.cluster.route(s.node.index, keys, s.asking)
}

func (s *session) writes(cmd command) bool {
	return len(cmd.keys()) > 0 && !s.cluster.store.onlyReads(cmd.name())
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
	case name == "SCAN":
		return func() { s.answerScan(cmd) }
	case name == "CLIENT" && cmd.subcommand() == "TRACKING":
		return func() { s.answerTracking(cmd[2:]) }
	case name == "INFO" && cmd.subcommand() == "SERVER":
		return func() {
			s.peer.WriteBulk(fmt.Sprintf("# Server\r\nredis_mode:cluster\r\nrun_id:%s\r\n", s.node.runID()))
		}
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
	case name == "READONLY", name == "READWRITE":
		return func() {
			s.readOnly = name == "READONLY"
			s.peer.WriteOK()
		}
	case s.node.primary != nil && (name == "FLUSHALL" || name == "FLUSHDB"):
		return func() { s.peer.WriteError(replyReadOnly) }
	case name == "SELECT" && cmd.subcommand() == "0":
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

	store := s.cluster.store
	store.scriptCaller = s.answerScriptCall
	defer func() { store.scriptCaller = nil }()
	if s.isTracked(cmd) || reshaperOf(cmd) != nil {
		s.peer.WriteRaw(s.reshape(cmd, s.captureTracked(s.peer, cmd)))
	} else {
		// A subscription keeps the peer that it was given, so not all can be captured.
		store.run(s.peer, cmd...)
	}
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

// answerScriptCall returns the reply to a command that a script calls.
func (s *session) answerScriptCall(script *server.Peer, cmd command) string {
	if cmd.leavesDatabase() || cmd.name() == "FLUSHALL" {
		return "-ERR clustertest does not support " + cmd.name() + " inside a script\r\n"
	}
	if slices.ContainsFunc(cmd.keys(), func(key string) bool { return !s.cluster.mayHold(s.node.db(), key) }) {
		return "-ERR Script attempted to access a non local key in a cluster node\r\n"
	}
	if s.node.primary != nil && s.writes(cmd) {
		return "-" + replyReadOnly + "\r\n"
	}
	s.node.commands[cmd.name()]++
	return s.captureTracked(script, cmd)
}
