package faultnet

import (
	"sync"
	"sync/atomic"
	"time"
)

// A link holds the faults that the connections to one address share.
type link struct {
	latency       atomic.Int64 // a time.Duration
	dropping      atomic.Bool
	cuts, dials   atomic.Int64
	writes, reads fuse
	up, down      pacer // of bytes
	node          pacer // of commands

	mu    sync.Mutex // taken before any conn's
	conns map[*conn]struct{}
}

func (l *link) limitsWrites() bool { return l.up.limited() || l.node.limited() }

// carry takes one turn for the start of a backlog that has waited since the
// given time. It returns how many bytes the server gets, and when.
func (l *link) carry(backlog []byte, since time.Time, scanner *commandScanner) (n int, due time.Time) {
	n, commands := scanner.scan(backlog[:min(len(backlog), l.up.turn(packetSize))], l.node.turn(1))
	return n, l.node.reserve(commands, l.up.reserve(n, since))
}

func (l *link) add(c *conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns[c] = struct{}{}
	if l.dropping.Load() { // the loss began during the dial
		c.sever(dead)
	}
}

func (l *link) remove(c *conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.conns, c)
}

func (l *link) sever(to state) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for c := range l.conns {
		c.sever(to)
	}
}

func (l *link) openConns() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.conns)
}
