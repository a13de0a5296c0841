package sweep

import (
	"context"
	"errors"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

type client interface {
	do(ctx context.Context, c call) error
	close()
}

// A world is a scenario that is being run.
type world struct {
	scenario
	t       *testing.T
	cluster *cluster
	net     *faultnet.Dialer
}

// An outcome is how one kind of client fared in a scenario.
type outcome struct {
	results []result // one for each call of the schedule

	// These leave out the warm-up.
	dials            [nodes]int
	topologyRequests int
}

type result struct {
	cause cause
	end   time.Duration
}

// A cause is why a call failed, or empty if it did not.
type cause string

const (
	skipped    cause = "skipped"
	wrongValue cause = "wrong value"
)

var errWrongValue = errors.New("wrong value")

func causeOf(err error) cause {
	switch {
	case err == nil:
		return ""
	case errors.Is(err, errWrongValue):
		return wrongValue
	case errors.Is(err, redisbatch.ErrSkipped):
		return skipped
	case errors.Is(err, redisbatch.ErrShed):
		return "shed"
	case errors.Is(err, context.DeadlineExceeded):
		return "deadline"
	case errors.Is(err, os.ErrDeadlineExceeded):
		return "I/O timeout"
	}
	return cause(err.Error())
}

// run plays s in virtual time. networkSeed decides the jitter.
func run(t *testing.T, s scenario, networkSeed uint64, newClient func(*world) client) (o outcome) {
	rig.Bubble(t, func(t *testing.T) {
		w := &world{scenario: s, t: t, cluster: startCluster(t, s.size)}
		w.net = newNetwork(w.cluster, networkSeed)
		w.lay()
		clients := make([]client, s.clients)
		for i := range clients {
			clients[i] = newClient(w)
		}
		defer func() {
			for _, addr := range w.cluster.addrs {
				w.net.Heal(addr) // so that backlogs drain
			}
			for _, c := range clients {
				c.close()
			}
		}()
		if !s.cold {
			w.warm(clients)
		}

		var before [nodes]int
		for node, addr := range w.cluster.addrs {
			before[node] = w.net.Dials(addr)
		}
		w.cluster.topologyRequests.Store(0)
		w.startWeather()
		o.results = w.offer(clients)
		for node, addr := range w.cluster.addrs {
			o.dials[node] = w.net.Dials(addr) - before[node]
		}
		o.topologyRequests = int(w.cluster.topologyRequests.Load())
	})
	return o
}

func newNetwork(c *cluster, seed uint64) *faultnet.Dialer {
	return &faultnet.Dialer{Base: c.network.Dial, Seed: seed}
}

// lay sets the faults that are there from the start.
func (w *world) lay() {
	for _, addr := range w.cluster.addrs {
		w.net.SetLatency(addr, w.distance)
		w.net.SetJitter(addr, w.jitter)
		w.net.SetHandshakeCost(addr, w.handshake)
	}
	if w.narrow {
		w.net.SetBandwidth(w.cluster.addrs[0], w.bandwidth())
	} else {
		w.net.SetServiceTime(w.cluster.addrs[0], w.service(1))
	}
	if w.huge > 0 { // The link also has room for the other calls.
		w.cluster.huge = make([]byte, w.huge)
		w.net.SetBandwidth(w.cluster.addrs[0], int(float64(w.huge)/w.hugeTime.Seconds())+2*w.bandwidth())
	}
	w.cluster.toil = func() {
		w.net.Stall(w.cluster.addrs[0], w.service(w.costly*w.keys))
		time.Sleep(w.service(w.costly * w.keys))
	}
}

// warm has each client in turn read from and write to every node a few times.
func (w *world) warm(clients []client) {
	for _, c := range clients {
		for i := range 4 {
			ctx, cancel := context.WithTimeout(w.t.Context(), time.Minute)
			err := c.do(ctx, call{write: i%2 == 1, keys: [nodes]int{w.keys, 1, 1}})
			cancel()
			require.NoError(w.t, err, "warming up for %v", w.scenario)
		}
	}
}

// startWeather sets the faults that begin with the traffic, or later.
func (w *world) startWeather() {
	addrs, stalled := w.cluster.addrs, w.cluster.addrs[:1]
	for _, addr := range addrs {
		w.net.SetJitter(addr, w.jitter) // It starts afresh, since the warm-up takes each client a different time.
	}
	if w.full {
		w.net.SetMaxClients(addrs[0], 0)
	}
	if w.stallAll {
		stalled = addrs
	}
	for _, at := range w.stalls() {
		for _, addr := range stalled {
			time.AfterFunc(at, func() { w.net.Stall(addr, w.stall) })
		}
	}
	time.AfterFunc(w.mishapAt, func() {
		switch w.mishap {
		case broken:
			w.net.ForgetAndReset(addrs[0])
		case dead:
			w.net.ForgetSilently(addrs[0])
		case pausedWrites:
			time.AfterFunc(w.paused, w.net.PauseWrites(addrs[0]))
		}
	})
	if w.changeAt > 0 {
		for _, addr := range addrs {
			time.AfterFunc(w.changeAt, func() { w.net.SetLatency(addr, w.laterDistance) })
		}
	}
}

// offer makes the scenario's calls, each at its time, and waits for them all.
func (w *world) offer(clients []client) []result {
	calls, start := w.schedule(), time.Now()
	results := make([]result, len(calls))

	// Callers are used again, since growing a new goroutine's stack costs more than its call.
	var callers sync.WaitGroup
	next := make(chan int)
	caller := func(i int) {
		for more := true; more; i, more = <-next {
			ctx, cancel := context.WithTimeout(context.Background(), calls[i].deadline)
			err := clients[calls[i].client].do(ctx, calls[i])
			cancel()
			results[i] = result{causeOf(err), time.Since(start)}
		}
	}
	for i, c := range calls {
		time.Sleep(c.at - time.Since(start))
		select {
		case next <- i:
		default:
			callers.Go(func() { caller(i) })
		}
	}
	close(next)
	callers.Wait()
	return results
}

// An opened is a Client from Open, with default options.
type opened struct {
	*redisbatch.Client
	value []byte
}

func newOpened(w *world) client {
	c, err := redisbatch.Open(&redis.ClusterOptions{Addrs: []string{w.cluster.addrs[w.seedNode]}, Dialer: w.net.Dial}, nil)
	require.NoError(w.t, err)
	return opened{c, w.cluster.padding}
}

func (o opened) close() { _ = o.Close() }

func (o opened) do(ctx context.Context, c call) error {
	keys := make([]string, 0, c.keys[0]+c.keys[1]+c.keys[2])
	for node := range nodes {
		keys = append(keys, c.keysOn(node)...)
	}
	if c.write {
		items := make([]redisbatch.Item, len(keys))
		for i, key := range keys {
			items[i] = redisbatch.Item{Key: key, Value: o.value}
		}
		results, _ := o.PutMany(ctx, items)
		return firstError(results)
	}
	results, _ := o.GetMany(ctx, keys)
	for i, r := range results {
		if r.Err == nil && ((len(r.Value) == len(o.value)) == (keys[i] == hugeKey) || string(r.Value[:len(keys[i])]) != keys[i]) {
			return errWrongValue
		}
	}
	return firstError(results)
}

func firstError(results []redisbatch.Result) error {
	for _, r := range results {
		if r.Err != nil {
			return r.Err
		}
	}
	return nil
}
