package clustertest

import (
	"bufio"
	"bytes"
	"errors"
	"net"
	"time"

	"github.com/alicebob/miniredis/v2/server"
)

// A session is one client's connection to a node. Three goroutines serve it,
// so that neither direction of the socket ever holds up the commands:
//
//	receive -> inbox -> serve -> outbox -> send
//
// miniredis's own loop will not do: it stops reading while a reply is blocked,
// and its hook is not atomic with the command.
type session struct {
	cluster *Cluster
	node    *node
	conn    net.Conn
	in      inbox
	out     outbox
	severed chan struct{} // closed by cut

	// Cluster.mu guards the rest.
	peer     *server.Peer
	isCut    bool
	asking   bool
	readOnly bool         // has sent READONLY
	tx       *transaction // nil outside MULTI

	prefixes []string // of the keys whose changes the client is told of
}

// startSession needs c.mu.
func (c *Cluster) startSession(n *node, conn net.Conn) {
	s := &session{cluster: c, node: n, conn: conn, severed: make(chan struct{})}
	s.out.ready = make(chan struct{}, 1)
	s.in.arrived = make(chan struct{}, 1)
	s.in.beforeWait, s.in.abandoned = s.out.release, s.severed
	s.peer = c.store.newPeer(n.db(), &s.out)
	n.sessions[s] = struct{}{}
	c.goroutines.Go(s.receive)
	c.goroutines.Go(s.serve)
	c.goroutines.Go(s.send)
}

// cut ends the session at once. It needs Cluster.mu, and a broadcast after it.
func (s *session) cut() {
	if !s.isCut {
		s.isCut = true
		close(s.severed)
		_ = s.conn.Close()
		delete(s.node.sessions, s)
		delete(s.node.trackers, s)
	}
}

func (s *session) receive() {
	buffer := make([]byte, 1<<10)
	for {
		n, err := s.conn.Read(buffer)
		if n > 0 {
			s.in.put(bytes.Clone(buffer[:n]), time.Now().Add(time.Duration(s.node.delay.Load())))
		}
		if n == len(buffer) && n < 64<<10 { // most connections never need a large one
			buffer = make([]byte, 4*n)
		}
		if err == nil && s.cluster.network != nil {
			s.cluster.mu.Lock()
			s.awaitThaw()
			s.cluster.mu.Unlock()
		}
		if err != nil {
			s.in.end()
			s.cluster.wake() // a blocking command gives up when its client has gone
			return
		}
	}
}

func (s *session) serve() {
	defer s.out.end()
	defer s.unsubscribe()
	r := bufio.NewReader(&s.in)
	for {
		cmd, err := readCommand(r)
		if errors.Is(err, errProtocol) {
			s.peer.WriteError(err.Error())
			s.peer.Flush()
		}
		if err != nil || !s.answer(cmd) {
			return
		}
	}
}

// answer runs one command, and reports whether the session goes on.
func (s *session) answer(cmd command) bool {
	s.cluster.mu.Lock()
	defer s.cluster.mu.Unlock()
	if !s.awaitThaw() {
		return false
	}
	s.out.beginReply()
	s.execute(cmd)
	if code := s.replyError(); code != "" {
		s.node.errors[code]++
	}
	s.node.announceChanges()
	s.cluster.changed.Broadcast()
	return !s.peer.Closed()
}

// replyError returns the error code of the reply being written, or "".
func (s *session) replyError() string {
	s.peer.Flush()
	return s.out.errorCode()
}

// unsubscribe ends the goroutines that miniredis runs for a subscriber.
func (s *session) unsubscribe() {
	s.cluster.mu.Lock()
	defer s.cluster.mu.Unlock()
	for _, name := range []string{"DISCARD", "UNSUBSCRIBE", "PUNSUBSCRIBE"} {
		s.cluster.store.capture(s.peer, name)
	}
}

func (s *session) send() {
	for last := false; !last; {
		var data []byte
		data, last = s.out.take()
		s.cluster.mu.Lock()
		s.awaitThaw()
		s.cluster.mu.Unlock()
		// A client that has gone misses its replies, but its commands still run.
		_, _ = s.conn.Write(data)
	}
	s.cluster.mu.Lock()
	defer s.cluster.mu.Unlock()
	s.cut()
}

// awaitThaw waits while the node is frozen, and reports whether the session is
// still alive. It needs Cluster.mu.
func (s *session) awaitThaw() bool {
	for s.node.frozen && !s.isCut {
		s.cluster.changed.Wait()
	}
	return !s.isCut
}

func (c *Cluster) wake() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.changed.Broadcast()
}
