package faultnet

import (
	"context"
	"io"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"syscall"
)

// A DialFunc is go-redis's Options.Dialer.
type DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error)

// A Tap stands in for one connection's Read, Write or both. It is for a fault that
// depends on what the bytes say, or that lies in the client's own socket.
type Tap struct {
	Read, Write func(base net.Conn, p []byte) (int, error) // nil for the base's own
}

// Tapped returns dial with a new Tap on each of its connections.
func Tapped(dial DialFunc, newTap func(addr string) Tap) DialFunc {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		base, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return newTap(addr).On(base), nil
	}
}

// Around returns dial with t on all of its connections.
func (t Tap) Around(dial DialFunc) DialFunc { return Tapped(dial, func(string) Tap { return t }) }

// On returns base with t on it. It hides the base's socket, as a wrapper of a user's would.
func (t Tap) On(base net.Conn) net.Conn {
	if t.Read == nil {
		t.Read = net.Conn.Read
	}
	if t.Write == nil {
		t.Write = net.Conn.Write
	}
	return &tapped{base, t}
}

// OnSocket is [Tap.On] for a connection that a client can still peek at.
func (t Tap) OnSocket(base net.Conn) net.Conn {
	return struct {
		net.Conn
		rawSocket
	}{t.On(base), base.(syscall.Conn)}
}

type rawSocket = syscall.Conn

type tapped struct {
	net.Conn
	tap Tap
}

func (c *tapped) Read(p []byte) (int, error)  { return c.tap.Read(c.Conn, p) }
func (c *tapped) Write(p []byte) (int, error) { return c.tap.Write(c.Conn, p) }

// BrokenPipe swallows so many writes, and fails the others as a socket does whose
// peer has gone. Reads go on.
func BrokenPipe(after int) Tap {
	var writes atomic.Int64
	return Tap{Write: func(_ net.Conn, p []byte) (int, error) {
		if writes.Add(1) > int64(after) {
			return 0, &net.OpError{Op: "write", Net: "tcp", Err: io.ErrClosedPipe}
		}
		return len(p), nil
	}}
}

// ShortReads delivers from one byte up to so many at a time.
func ShortReads(most int) Tap {
	return Tap{Read: func(base net.Conn, p []byte) (int, error) { return base.Read(p[:min(len(p), 1+rand.IntN(most))]) }}
}

// Meter adds the bytes that pass either way to total.
func Meter(total *atomic.Int64) Tap {
	count := func(n int, err error) (int, error) {
		total.Add(int64(n))
		return n, err
	}
	return Tap{
		Read:  func(base net.Conn, p []byte) (int, error) { return count(base.Read(p)) },
		Write: func(base net.Conn, p []byte) (int, error) { return count(base.Write(p)) },
	}
}
