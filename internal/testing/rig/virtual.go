package rig

import (
	"context"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	_ "unsafe" // for go:linkname

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/bubble"
)

// Virtual runs f for each of [Ways] in a [Bubble], on three primaries on an
// in-memory network. [Way.On] makes a Client for them.
func Virtual(t *testing.T, f func(t *testing.T, way Way, c *clustertest.Cluster)) {
	t.Helper()
	EachWay(t, func(t *testing.T, way Way) {
		Bubble(t, func(t *testing.T) { f(t, way, Fake(t, primaries)) })
	})
}

// Bubble runs f in virtual time, where t.Run is not allowed. It is synctest.Test,
// except that it outwaits the goroutines that sleep on after a go-redis client is
// closed, and that a leak or a deadlock fails only t.
//
// The bubble has an in-memory network, which [Fake], [Listen], [Dial] and the clients
// of this package use while it lasts.
//
// Neither t nor its parents may be parallel, because of [goRedisTimers].
func Bubble(t *testing.T, f func(t *testing.T)) {
	t.Helper()
	if _, usesServer := serverUsers.Load(topLevel(t)); !usesServer && os.Getenv("REDISBATCH_REAL_ONLY") != "" {
		t.Skip("REDISBATCH_REAL_ONLY is set")
	}
	defer memory.Store(nil)
	inVirtualTime(t, func(t *testing.T) {
		memory.Store(new(clustertest.Network))
		f(t)
	})
}

// inVirtualTime is Bubble without the network.
func inVirtualTime(t *testing.T, f func(t *testing.T)) {
	t.Helper()
	t.Setenv("REDISBATCH_BUBBLE", t.Name()) // panics in a parallel test
	// What an earlier test has left in go-redis's dial retries ends by the wall clock, so f could not outwait it.
	if !Eventually(func() bool { return Goroutines() == 0 }) {
		t.Fatal("the library runs goroutines outside the bubble")
	}
	forgetGoRedisTimers()
	defer forgetGoRedisTimers()
	defer func() {
		if problem := recover(); problem != nil {
			stacks := make([]byte, 64<<10)
			t.Fatalf("%v\n\n%s", problem, stacks[:runtime.Stack(stacks, true)])
		}
	}()
	bubble.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(time.Minute) })
		f(t)
	})
}

// memory is the network of the Bubble that is running, or nil.
var memory atomic.Pointer[clustertest.Network]

// Fake starts an in-process cluster: in memory inside a [Bubble], else on loopback.
func Fake(t testing.TB, primaries int) *clustertest.Cluster {
	t.Helper()
	if network := memory.Load(); network != nil {
		return network.Run(t, primaries)
	}
	return clustertest.Run(t, primaries)
}

// Listen listens at a new address: in memory inside a [Bubble], else on loopback.
func Listen() (net.Listener, error) {
	if network := memory.Load(); network != nil {
		return network.Listen("")
	}
	return net.Listen("tcp", "127.0.0.1:0")
}

// Dial reaches what [Fake] and [Listen] have started.
func Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	if inMemory := memory.Load(); inMemory != nil {
		return inMemory.Dial(ctx, network, addr)
	}
	return new(net.Dialer).DialContext(ctx, network, addr)
}

// goRedisTimers is the process-wide pool of the timers with which go-redis waits
// for a free connection. A timer that crosses the edge of a bubble ends the process.
// Two garbage collections empty the pool too, but cost more than most tests do.
//
//go:linkname goRedisTimers github.com/redis/go-redis/v9/internal.semTimers
var goRedisTimers sync.Pool

func forgetGoRedisTimers() { goRedisTimers = sync.Pool{New: goRedisTimers.New} }
