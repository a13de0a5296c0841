// Package faultnet puts a server far away, behind a narrow or lossy link, makes
// it slow, stalled or full, or cuts its connections at a chosen byte. It wraps
// the client's end of each connection, so it needs no proxy and the servers keep
// their addresses. Clients that share a Dialer share its links and servers. A [Tap]
// serves for the faults that depend on what the bytes say.
//
//	var faults faultnet.Dialer
//	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs, Dialer: faults.Dial})
//	faults.CutAfterRead(addrs[0], 0) // the next command runs, and its reply is lost
//
// A fault belongs to an address, and applies to its open and future
// connections. Bytes are counted over all of them, handshakes included, so
// warm the client up before aiming at a particular byte.
package faultnet

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"
)

// Dialer holds the faults of each address. The zero value has no faults. Its
// methods are safe for concurrent use.
type Dialer struct {
	// Base opens the connections. With an in-memory one, everything works inside
	// testing/synctest. Nil dials TCP, and only to loopback IP addresses.
	Base DialFunc

	// Seed decides the jitter and which packets are lost.
	Seed uint64

	mu    sync.Mutex
	links map[string]*link
}

// Dial has the signature of go-redis's Options.Dialer. It takes a round trip.
func (d *Dialer) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	l := d.link(addr)
	dropped := l.dropping.Load()
	l.dials.Add(1)
	if trip := l.path.out() + l.path.back(); dropped || trip > 0 {
		var answered <-chan time.Time
		if !dropped {
			answered = time.After(trip)
		}
		select {
		case <-answered:
		case <-ctx.Done():
			return nil, &net.OpError{Op: "dial", Net: network, Err: ctx.Err()}
		}
	}
	if !l.admit() {
		c := newConn(newRefusal(), l)
		c.refused = true
		l.add(c)
		return c, nil
	}
	dial := d.Base
	if dial == nil {
		dial = dialLoopback
	}
	base, err := dial(ctx, network, addr)
	if err != nil {
		l.release()
		return nil, err
	}
	c := newConn(base, l)
	l.add(c)
	if _, ok := base.(syscall.Conn); ok {
		return socket{c}, nil
	}
	return c, nil
}

func dialLoopback(ctx context.Context, network, addr string) (net.Conn, error) {
	target, err := netip.ParseAddrPort(addr)
	if err != nil || !target.Addr().IsLoopback() {
		return nil, fmt.Errorf("faultnet: %q is not a loopback IP address with a port", addr)
	}
	return new(net.Dialer).DialContext(ctx, network, addr)
}

// SetBandwidth limits the link to addr to so many bytes a second in each
// direction, for which its connections take turns. Zero ends the limit.
//
// As on a socket, a write returns once its bytes are in a buffer, here of
// 256 KiB, and they still arrive after Close. Replies end with Close.
func (d *Dialer) SetBandwidth(addr string, bytesPerSecond int) {
	l := d.link(addr).shape()
	l.up.setRate(float64(bytesPerSecond))
	l.down.setRate(float64(bytesPerSecond))
}

// SetServiceTime makes addr a node that runs one command at a time and takes so
// long over each, handshakes included. Its connections take turns, and writes
// are buffered as for [Dialer.SetBandwidth]. Zero ends it. It does not work
// under TLS, and must be called while no command is half written.
func (d *Dialer) SetServiceTime(addr string, perCommand time.Duration) {
	var rate float64
	if perCommand > 0 {
		rate = 1 / perCommand.Seconds()
	}
	d.link(addr).shape().node.setRate(rate)
}

// Stall makes the server at addr stand still for so long, once it has finished
// the commands in hand, as a fork or a slow script does. It returns at once.
// Meanwhile dials succeed, writes are buffered, and earlier replies still arrive.
func (d *Dialer) Stall(addr string, length time.Duration) {
	d.link(addr).shape().node.occupy(length, time.Now())
}

// PauseWrites does what CLIENT PAUSE WRITE does, until resume or [Dialer.Heal]: each
// connection to addr stops at its next write, script or transaction, and the others go on.
// What waits on a connection that is closed never runs.
// It does not work under TLS, and misses a command whose name is split over two writes.
func (d *Dialer) PauseWrites(addr string) (resume func()) {
	l := d.link(addr).shape()
	l.paused.Store(true)
	return l.resume
}

// SetHandshakeCost makes the first bytes of each new connection take so much of
// the server's time, in which it serves nobody else, as a TLS handshake does.
func (d *Dialer) SetHandshakeCost(addr string, cost time.Duration) {
	l := d.link(addr).shape()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.handshake = cost
}

// SetMaxClients leaves the server at addr room for n of this Dialer's connections.
// Those that are open go on working. As at Redis's maxclients, a further dial
// succeeds, its first command gets "ERR max number of clients reached", and the
// server hangs up. It does not work under TLS. A negative n ends the limit.
func (d *Dialer) SetMaxClients(addr string, n int) {
	l := d.link(addr)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.maxClients = n
}

// DropPackets loses everything to and from addr until [Dialer.Heal]. The
// connections that are open stay silent for good. A dial that begins meanwhile
// hangs until its context ends.
func (d *Dialer) DropPackets(addr string) {
	l := d.link(addr)
	l.dropping.Store(true)
	l.sever(dead)
}

// ForgetAndReset acts as a load balancer that has forgotten the open connections
// to addr. Each looks healthy until it is written to. That write succeeds,
// reaches nobody, and is answered with a reset. New connections work.
func (d *Dialer) ForgetAndReset(addr string) { d.link(addr).sever(forgotten) }

// ForgetSilently is [Dialer.ForgetAndReset] for a balancer that answers nothing.
func (d *Dialer) ForgetSilently(addr string) { d.link(addr).sever(dead) }

// SetLatency makes a round trip to addr take so long: each byte takes half of it
// in each direction, however many others are under way. Bytes that have left
// keep their time of arrival, and are not overtaken. Zero ends it.
func (d *Dialer) SetLatency(addr string, roundTrip time.Duration) {
	d.link(addr).shape().path.change(func(p *path) { p.latency = roundTrip })
}

// SetSendDelay is [Dialer.SetLatency] with all of the delay on the way to addr.
// A real timer takes a millisecond at least, so a short round trip on the real
// clock has room for only one.
func (d *Dialer) SetSendDelay(addr string, delay time.Duration) {
	d.link(addr).shape().path.change(func(p *path) { p.sendDelay = delay })
}

// SetJitter makes a round trip to addr take up to so much longer, at random. The same
// Seed gives the same delay to a packet that leaves equally long after this call.
func (d *Dialer) SetJitter(addr string, jitter time.Duration) {
	d.link(addr).shape().path.change(func(p *path) { p.jitter, p.jitterSince = jitter, time.Now() })
}

// SetLoss loses a share, from 0 to 1, of the packets to and from addr. As in TCP,
// each is sent again after a round trip and 200 ms, and holds up the bytes behind
// it on its connection. A packet is what is written at once.
func (d *Dialer) SetLoss(addr string, share float64) {
	d.link(addr).shape().path.change(func(p *path) { p.loss = share })
}

// CutAfterWrite lets n more bytes reach addr, and cuts the connection that
// writes the next. It fires once.
func (d *Dialer) CutAfterWrite(addr string, n int) { d.link(addr).writes.arm(n, nil) }

// CutAfterRead lets n more bytes be read from addr, and cuts the connection
// that receives the next. It fires once.
func (d *Dialer) CutAfterRead(addr string, n int) { d.link(addr).reads.arm(n, nil) }

// CutRandomly keeps cutting connections to addr, on average once in meanBytes
// in each direction. The offsets depend only on seed.
func (d *Dialer) CutRandomly(addr string, seed uint64, meanBytes int) {
	l := d.link(addr)
	for direction, f := range []*fuse{&l.writes, &l.reads} {
		random := rand.New(rand.NewPCG(seed, uint64(direction)))
		gap := func() int { return int(random.ExpFloat64() * float64(meanBytes)) }
		f.arm(gap(), gap)
	}
}

// Heal removes every fault of addr. Connections that were cut, silenced or
// forgotten stay so.
func (d *Dialer) Heal(addr string) { d.link(addr).heal() }

// Cuts returns how many connections to addr have been cut, so that a test can
// check that its fault happened.
func (d *Dialer) Cuts(addr string) int { return int(d.link(addr).cuts.Load()) }

// Dials returns how many dials to addr have begun, whatever became of them.
func (d *Dialer) Dials(addr string) int { return int(d.link(addr).dials.Load()) }

// OpenConns returns how many connections to addr the client has not closed.
func (d *Dialer) OpenConns(addr string) int { return d.link(addr).openConns() }

func (d *Dialer) link(addr string) *link {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.links == nil {
		d.links = map[string]*link{}
	}
	if d.links[addr] == nil {
		random := rand.New(rand.NewPCG(d.Seed, uint64(len(d.links))))
		d.links[addr] = &link{
			conns: map[*conn]struct{}{}, maxClients: -1,
			path: path{random: random, jitterSeed: random.Uint64()},
		}
	}
	return d.links[addr]
}
