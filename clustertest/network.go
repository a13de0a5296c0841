package clustertest

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"testing"
)

// Ports are handed out from above the range that servers and Linux use, so that
// a client that was not given the Dialer finds nothing at the address.
const firstPort, portsPerHost = 61001, 4000

// A Network carries connections in memory. Everything on it blocks durably, so a
// cluster and its clients can run inside a [testing/synctest] bubble, where a
// timeout of minutes takes no time. Make the Network and its clients inside the
// bubble, and give each client [Network.Dial] or [Cluster.Dial] as its Dialer.
//
// Its connections behave as TCP sockets do. They have deadlines and CloseWrite,
// a write blocks once the peer is 256 KiB behind, and errors are a [*net.OpError]
// around the usual cause, such as [syscall.ECONNREFUSED]. On Unix they are a
// [syscall.Conn] that can be peeked at, which is how clients check an idle
// connection. Bytes take no time to arrive; see [Cluster.Delay].
//
// The zero value is an empty network. Its methods are safe for concurrent use.
type Network struct {
	mu        sync.Mutex
	listeners map[netip.AddrPort]*listener
	assigned  int // how many addresses have been handed out to listeners
	dials     int
}

// Start is the function [Start] for a cluster on n. A Network can hold several
// clusters, each with addresses and node IDs of its own.
func (n *Network) Start(primaries int) (*Cluster, error) { return start(n, primaries) }

// Run is the function [Run] for a cluster on n.
func (n *Network) Run(t testing.TB, primaries int) *Cluster {
	t.Helper()
	return run(t, n, primaries)
}

// Listen returns a listener on n, for a server of your own. addr is an IP address
// and a port. If it is empty, Listen picks one that n has never picked before.
func (n *Network) Listen(addr string) (net.Listener, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if addr == "" {
		addr = n.unusedAddr().String()
	}
	at, err := parseAddr(addr)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: "tcp", Err: err}
	}
	l := &listener{network: n, addr: net.TCPAddrFromAddrPort(at), at: at}
	if n.listeners[at] != nil {
		return nil, &net.OpError{Op: "listen", Net: "tcp", Addr: l.addr, Err: os.NewSyscallError("bind", syscall.EADDRINUSE)}
	}
	if n.listeners == nil {
		n.listeners = map[netip.AddrPort]*listener{}
	}
	l.changed.L, n.listeners[at] = &n.mu, l
	return l, nil
}

func (n *Network) unusedAddr() netip.AddrPort {
	for {
		host, port := 1+n.assigned/portsPerHost, firstPort+n.assigned%portsPerHost
		n.assigned++
		at := netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, byte(host >> 8), byte(host)}), uint16(port))
		if n.listeners[at] == nil {
			return at
		}
	}
}

// Dial connects to whatever listens at addr on n, and never touches a real
// network. It has the signature of go-redis's Dialer option.
func (n *Network) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	at, err := parseAddr(addr)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	l := n.listeners[at]
	if err = ctx.Err(); err == nil && l == nil {
		err = os.NewSyscallError("connect", syscall.ECONNREFUSED)
	}
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Addr: net.TCPAddrFromAddrPort(at), Err: err}
	}
	n.dials++
	client, server := connect(&net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 32768 + n.dials%28000}, l.addr)
	l.backlog = append(l.backlog, server)
	l.changed.Signal()
	return client, nil
}

func parseAddr(addr string) (netip.AddrPort, error) {
	at, err := netip.ParseAddrPort(addr)
	if err != nil || at.Port() == 0 {
		return at, fmt.Errorf("clustertest: %q is not an IP address with a port, and the in-memory network has no names", addr)
	}
	return at, nil
}

// A listener is an address on a Network, whose mutex guards it.
type listener struct {
	network *Network
	at      netip.AddrPort
	addr    *net.TCPAddr

	changed sync.Cond
	backlog []*conn // dialled and not yet accepted
	closed  bool
}

func (l *listener) Addr() net.Addr { return l.addr }

func (l *listener) Accept() (net.Conn, error) {
	l.network.mu.Lock()
	defer l.network.mu.Unlock()
	for len(l.backlog) == 0 {
		if l.closed {
			return nil, &net.OpError{Op: "accept", Net: "tcp", Addr: l.addr, Err: net.ErrClosed}
		}
		l.changed.Wait()
	}
	c := l.backlog[0]
	l.backlog[0], l.backlog = nil, l.backlog[1:]
	return c, nil
}

func (l *listener) Close() error {
	l.network.mu.Lock()
	defer l.network.mu.Unlock()
	if l.closed {
		return &net.OpError{Op: "close", Net: "tcp", Addr: l.addr, Err: net.ErrClosed}
	}
	for _, c := range l.backlog {
		_ = c.Close()
	}
	l.closed, l.backlog = true, nil
	delete(l.network.listeners, l.at)
	l.changed.Broadcast()
	return nil
}
