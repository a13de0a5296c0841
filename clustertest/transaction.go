package clustertest

import (
	"io"

	"github.com/alicebob/miniredis/v2/server"
)

const replyQueued = "+QUEUED\r\n"

// A transaction holds the commands queued since MULTI. EXEC runs them one by
// one, which is atomic since Cluster.mu is held. miniredis sees an empty
// transaction, which tells whether a watched key has changed.
type transaction struct {
	commands []command
	keys     []string
	refused  bool // one was not queued, so EXEC must fail
}

func (s *session) executeInTransaction(cmd command) {
	switch cmd.name() {
	case "EXEC":
		s.commit()
	case "DISCARD":
		s.node.commands["DISCARD"]++
		s.discard()
		s.peer.WriteOK()
	case "MULTI", "WATCH", "QUIT":
		s.forward(cmd) // These are not queued.
	case "ASKING", "READONLY", "READWRITE", "SELECT":
		s.refuse("ERR clustertest does not support " + cmd.name() + " inside MULTI")
	default:
		s.queue(cmd)
	}
}

func (s *session) queue(cmd command) {
	if s.ownAnswer(cmd) == nil {
		if _, reply := s.queueAside(cmd); isError(reply) {
			s.tx.refused = true
			s.peer.WriteRaw(reply)
			return
		}
	}
	s.tx.commands = append(s.tx.commands, cmd)
	s.tx.keys = append(s.tx.keys, cmd.keys()...)
	s.peer.WriteRaw(replyQueued)
}

// queueAside has miniredis check cmd, by queueing it on a new connection.
func (s *session) queueAside(cmd command) (peer *server.Peer, reply string) {
	store := s.cluster.store
	peer = store.newPeer(s.node.db(), io.Discard)
	peer.Resp3 = s.peer.Resp3
	store.run(peer, "MULTI")
	return peer, store.capture(peer, cmd...)
}

// commit routes the queued keys again, and together: their slots may differ,
// or have moved since they were queued.
func (s *session) commit() {
	refusal := s.route(s.tx.keys, s.tx.commands...)
	if refusal == "" && s.tx.refused {
		refusal = "EXECABORT Transaction discarded because of previous errors."
	}
	if refusal != "" {
		s.discard()
		s.peer.WriteError(refusal)
		return
	}
	commands := s.tx.commands
	s.tx = nil
	s.node.commands["EXEC"]++
	s.loseReplyIfDue(commands...)
	exec := command{"EXEC"}
	if reply := s.cluster.store.capture(s.peer, exec...); isNull(reply) { // A watched key has changed.
		s.peer.WriteRaw(s.reshape(exec, reply))
		return
	}
	s.peer.WriteLen(len(commands))
	for _, cmd := range commands {
		s.run(cmd)
	}
}

func (s *session) discard() {
	s.cluster.store.capture(s.peer, "DISCARD")
	s.tx = nil
}
