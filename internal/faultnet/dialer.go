// Package faultnet makes a client's connections slow, or cuts them at a chosen
// byte. It wraps the client's end of each connection, so it needs no proxy and
// the servers keep their addresses.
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
	"time"
)

// Dialer dials loopback addresses, and holds the faults of each. The zero value
// has no faults. Its methods are safe for concurrent use.
type Dialer struct {
	mu    sync.Mutex
	links map[string]*link
}

// Dial has the signature of go-redis's Options.Dialer. It refuses any address
// that is not a loopback IP address with a port.
func (d *Dialer) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	target, err := netip.ParseAddrPort(addr)
	if err != nil || !target.Addr().IsLoopback() {
		return nil, fmt.Errorf("faultnet: %q is not a loopback IP address with a port", addr)
	}
	tcp, err := new(net.Dialer).DialTCP(ctx, network, netip.AddrPort{}, target)
	if err != nil {
		return nil, err
	}
	return &conn{Conn: tcp, tcp: tcp, link: d.link(addr), closed: make(chan struct{})}, nil
}

// SetLatency holds replies back until latency after the last write, so a round
// trip takes that long however many commands it carries. Zero ends it.
func (d *Dialer) SetLatency(addr string, latency time.Duration) {
	d.link(addr).latency.Store(int64(latency))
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

// Heal removes every fault of addr. Connections that were cut stay cut.
func (d *Dialer) Heal(addr string) {
	l := d.link(addr)
	l.latency.Store(0)
	l.writes.disarm()
	l.reads.disarm()
}

// Cuts returns how many connections to addr have been cut, so that a test can
// check that its fault happened.
func (d *Dialer) Cuts(addr string) int { return int(d.link(addr).cuts.Load()) }

func (d *Dialer) link(addr string) *link {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.links == nil {
		d.links = map[string]*link{}
	}
	if d.links[addr] == nil {
		d.links[addr] = &link{}
	}
	return d.links[addr]
}
