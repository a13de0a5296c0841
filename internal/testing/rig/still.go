package rig

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"
)

// EachStill is [Each] on a clock that stands still while a goroutine waits for a
// socket. However slow the machine is, the library then sends no probe and repeats no
// read, so a test can count commands and exchanges, or cut the very next reply.
//
// That is a [Bubble] with the clusters outside it, and the same rules apply. A client
// must come from this package or use c.Dial. A wait for a frozen node or for a Tracker's
// notices would stop the clock for good.
func EachStill(t *testing.T, f func(t *testing.T, c Cluster)) {
	t.Helper()
	Each(t, func(t *testing.T, c Cluster) { Still(t, c, f) })
}

// Still is [EachStill] for one cluster on sockets.
func Still(t *testing.T, c Cluster, f func(t *testing.T, c Cluster)) {
	t.Helper()
	o := outside{c, make(chan func()), make(chan struct{})}
	defer close(o.calls)
	go func() {
		for call := range o.calls {
			call()
			o.done <- struct{}{}
		}
	}()
	defer still.Store(false)
	inVirtualTime(t, func(t *testing.T) {
		still.Store(true)
		f(t, o)
	})
}

// still is set while [Still] runs.
var still atomic.Bool

// A stillConn is a socket whose deadlines do not come by themselves, as the system would
// time them by the wall clock. It keeps one of a minute, which ends a test that hangs.
type stillConn struct{ *net.TCPConn }

func dialStill(ctx context.Context, network, addr string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, addr)
	if socket, ok := conn.(*net.TCPConn); ok {
		return stillConn{socket}, nil
	}
	return conn, err
}

func (c stillConn) SetDeadline(t time.Time) error { return c.TCPConn.SetDeadline(postpone(t)) }

func (c stillConn) SetReadDeadline(t time.Time) error { return c.TCPConn.SetReadDeadline(postpone(t)) }

func (c stillConn) SetWriteDeadline(t time.Time) error {
	return c.TCPConn.SetWriteDeadline(postpone(t))
}

func postpone(deadline time.Time) time.Time {
	if deadline.After(time.Now()) {
		return deadline.Add(time.Minute)
	}
	return deadline
}

// An outside steers a cluster from within a bubble. The work is done on a goroutine
// outside it, since the servers take their time by the wall clock.
type outside struct {
	c     Cluster
	calls chan func()
	done  chan struct{}
}

func (o outside) run(call func()) {
	o.calls <- call
	<-o.done
}

func ask[T any](o outside, call func() T) (answer T) {
	o.run(func() { answer = call() })
	return answer
}

func (outside) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	return dialStill(ctx, network, addr)
}

func (o outside) AddPrimary() (node int, err error) {
	o.run(func() { node, err = o.c.AddPrimary() })
	return node, err
}

func (o outside) MoveSlot(slot, to int) error {
	return ask(o, func() error { return o.c.MoveSlot(slot, to) })
}

func (o outside) BeginMigration(slot, to int) error {
	return ask(o, func() error { return o.c.BeginMigration(slot, to) })
}

func (o outside) MigrateKeys(keys ...string) error {
	return ask(o, func() error { return o.c.MigrateKeys(keys...) })
}

func (o outside) CommandCount(node int, name string) int {
	return ask(o, func() int { return o.c.CommandCount(node, name) })
}

func (o outside) ErrorCount(node int, code string) int {
	return ask(o, func() int { return o.c.ErrorCount(node, code) })
}

func (o outside) Addrs() []string             { return o.c.Addrs() }
func (o outside) NodeOf(key string) int       { return ask(o, func() int { return o.c.NodeOf(key) }) }
func (o outside) Stop(node int) error         { return ask(o, func() error { return o.c.Stop(node) }) }
func (o outside) Restart(node int) error      { return ask(o, func() error { return o.c.Restart(node) }) }
func (o outside) Freeze(node int) error       { return ask(o, func() error { return o.c.Freeze(node) }) }
func (o outside) Resume(node int) error       { return ask(o, func() error { return o.c.Resume(node) }) }
func (o outside) FastForward(d time.Duration) { o.run(func() { o.c.FastForward(d) }) }
func (o outside) ResetCounts()                { o.run(o.c.ResetCounts) }
