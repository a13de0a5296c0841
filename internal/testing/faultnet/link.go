package faultnet

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// sendBuffer is how many bytes may wait for a slow link, node or reader.
	sendBuffer = 256 << 10

	// maxInFlight is how many more may be crossing the distance. Linux lets a
	// socket's buffer grow to this.
	maxInFlight = 4 << 20
)

// A link holds the faults that the connections to one address share.
type link struct {
	path          path
	dropping      atomic.Bool
	paused        atomic.Bool // for writes
	cuts, dials   atomic.Int64
	writes, reads fuse
	up, down      pacer // of bytes
	node          pacer // of the server's time, in commands

	mu         sync.Mutex // taken before any conn's
	conns      map[*conn]struct{}
	shaped     bool
	handshake  time.Duration
	clients    int // connections that the server has taken, or is about to
	maxClients int // negative for no limit
}

// window returns how many bytes a connection may have under way in one direction.
func (l *link) window() int {
	return sendBuffer + min(l.up.within(l.path.longest()), maxInFlight)
}

// admit reports whether the server has room for another connection, and counts it.
func (l *link) admit() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.maxClients >= 0 && l.clients >= l.maxClients {
		return false
	}
	l.clients++
	return true
}

// release undoes admit.
func (l *link) release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.clients--
}

func (l *link) add(c *conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns[c] = struct{}{}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.refused {
		c.handshake = l.handshake
	}
	if l.shaped {
		c.shape()
	}
	if l.dropping.Load() { // the loss began during the dial
		c.sever(dead)
	}
}

func (l *link) remove(c *conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, open := l.conns[c]; open && !c.refused {
		l.clients--
	}
	delete(l.conns, c)
}

// shape prepares the open and the future connections for a fault that involves time.
func (l *link) shape() *link {
	l.mu.Lock()
	l.shaped = true
	l.mu.Unlock()
	l.each((*conn).shape)
	return l
}

// each calls f for every open connection, with its mu held.
func (l *link) each(f func(*conn)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for c := range l.conns {
		c.mu.Lock()
		f(c)
		c.mu.Unlock()
	}
}

func (l *link) sever(to state) { l.each(func(c *conn) { c.sever(to) }) }

func (l *link) heal() {
	l.path.change(func(p *path) { p.latency, p.jitter, p.sendDelay, p.loss = 0, 0, 0, 0 })
	l.dropping.Store(false)
	l.up.clear()
	l.down.clear()
	l.node.clear()
	l.writes.disarm()
	l.reads.disarm()
	l.mu.Lock()
	l.shaped, l.handshake, l.maxClients = false, 0, -1
	l.mu.Unlock()
	l.resume()
}

// resume ends a pause of writes, and has each uplink look at its queue again.
func (l *link) resume() {
	l.paused.Store(false)
	l.node.idleUntil(time.Now())
	l.each(func(c *conn) {
		if c.up != nil {
			c.up.hurry()
		}
	})
}

func (l *link) openConns() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.conns)
}
