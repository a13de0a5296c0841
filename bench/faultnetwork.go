package main

import (
	"context"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
)

const (
	// trickle is the time between the calls of a lightly loaded service.
	trickle = 20 * time.Millisecond
	// recoveryLimit is how long a client has to recover.
	recoveryLimit = 15 * time.Second
)

// readFor reads at a trickle for a while, and returns a func that waits for the calls.
func (c *subject) readFor(d time.Duration, tasks []task) (wait func() []attempt) {
	return c.offer(int(d/trickle), trickle, reading, tasks)
}

// recovery reads at a trickle, and says how long it was until the first of ten
// calls in a row succeeded.
func (c *subject) recovery(tasks []task) string {
	const inARow = 10
	var (
		calls sync.WaitGroup
		mu    sync.Mutex
		ends  = map[int]time.Time{} // of the calls that succeeded, by their order of starting
	)
	defer calls.Wait()
	start := time.Now()
	for i := 0; time.Since(start) < recoveryLimit; i++ {
		calls.Go(func() {
			if a := c.try(faultDeadline, reading, tasks); a.succeeded {
				mu.Lock()
				defer mu.Unlock()
				ends[i] = a.end
			}
		})
		time.Sleep(trickle)

		mu.Lock()
		first := i + 1
		for !ends[first-1].IsZero() {
			first--
		}
		end := ends[first]
		mu.Unlock()
		if i+1-first >= inARow {
			return formatTime(end.Sub(start))
		}
	}
	return "Not in " + strings.Replace(formatTime(recoveryLimit), ".0", "", 1)
}

func (r *faultRun) packetLoss() {
	report := r.addRow("A node's packets are lost for 1 s, and its connections stay dead: time to recover after that")
	tasks := r.tasks(30, 64, false)
	together(r.connect(reading, tasks), func(c *subject) {
		c.net.DropPackets(r.sickAddr())
		wait := c.readFor(time.Second, tasks)
		c.net.Heal(r.sickAddr())
		report(c, "%s", c.recovery(tasks))
		c.close()
		wait()
	})
}

func (r *faultRun) lossyProxy() {
	report := r.addRow("A proxy accepts connections but drops their bytes for 1 s, and they stay dead: time to recover after that")
	tasks := r.tasks(30, 64, false)
	dropping := make([]atomic.Bool, 1+len(r.contenders))
	together(r.connectAt(reading, tasks, func(c *subject) site {
		return site{addrs: r.cluster.Addrs(), dial: func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := c.net.Dial(ctx, network, addr)
			if dropping[c.column].Load() {
				c.net.ForgetSilently(r.sickAddr())
			}
			return conn, err
		}}
	}), func(c *subject) {
		dropping[c.column].Store(true)
		c.net.ForgetSilently(r.sickAddr())
		wait := c.readFor(time.Second, tasks)
		dropping[c.column].Store(false)
		report(c, "%s", c.recovery(tasks))
		c.close()
		wait()
	})
}

func (r *faultRun) longSilence() {
	reportCalls := r.addRow("A node has been frozen for 3 s: the median call of 30 keys")
	reportRecovery := r.addRow("That node resumes: time to recover")
	tasks := r.tasks(30, 64, false)
	subjects := r.connect(reading, tasks)
	check(r.cluster.Freeze(0))

	// The node stays frozen until the last of the calls that are measured has had
	// its time. A client that outstays a deadline is ended by the node's return.
	const before, measured, after = 3 * time.Second, time.Second, 2 * faultDeadline
	var frozen sync.WaitGroup
	frozen.Go(func() {
		time.Sleep(before + measured + after)
		check(r.cluster.Resume(0))
	})
	together(subjects, func(c *subject) {
		defer c.close()
		defer c.readFor(before, tasks)()
		wait := c.readFor(measured, tasks)
		defer c.readFor(after, tasks)()
		frozen.Wait()
		reportRecovery(c, "%s", c.recovery(tasks))

		attempts := wait()
		if took := medianTime(attempts); took > after {
			reportCalls(c, "Waits for the node")
		} else {
			reportCalls(c, "%d keys in %s", attempts[len(attempts)/2].done, formatTime(took))
		}
	})
}

func (r *faultRun) deadIdleConnections() {
	const calls = 10
	tasks := r.tasks(keysPerCall, 64, true)
	var rows sync.WaitGroup
	defer rows.Wait()
	for _, row := range []struct {
		label    string
		what     verb
		silently bool
	}{
		{"A balancer forgets idle connections and resets them: reads that fail, of the next 10", reading, false},
		{"The same: writes that fail", writing, false},
		{"A balancer forgets idle connections and drops their packets: reads that fail, of the next 10", reading, true},
		{"The same: writes that fail", writing, true},
	} {
		report := r.addRow(row.label)
		measure := func(c *subject) {
			defer c.close()
			c.net.SetLatency(r.sickAddr(), trickle) // so that three calls overlap, and a pool opens three connections
			c.offer(3, trickle/4, row.what, tasks)()
			c.net.Heal(r.sickAddr())
			c.warm(row.what, tasks)
			time.Sleep(1500 * time.Millisecond) // the quiet spell

			if row.silently {
				c.net.ForgetSilently(r.sickAddr())
			} else {
				c.net.ForgetAndReset(r.sickAddr())
			}
			attempts := make([]attempt, calls)
			var total time.Duration
			for i := range attempts {
				attempts[i] = c.try(faultDeadline, row.what, tasks)
				total += attempts[i].took()
			}
			report(c, "%d; all 10 take %s", failures(attempts), formatTime(total))
		}
		rows.Go(func() { together(r.connect(row.what, tasks), measure) })
		time.Sleep(time.Second / 2) // so that one row's first calls do not slow the next one's
	}
}

// newAddresses stands a second cluster, with the same keys, in for nodes that
// have all moved. The seed is a name that only the dialer resolves.
func (r *faultRun) newAddresses() {
	report := r.addRow("Another cluster takes the seed's name, and the old addresses hang: time to recover")
	tasks := r.tasks(30, 64, false)
	moved := &faultRun{ctx: r.ctx, cluster: must(realcluster.Start(realcluster.Config{}))}
	defer moved.cluster.Close()
	moved.store(tasks)

	seed := strings.Replace(r.sickAddr(), "127.0.0.1", "localhost", 1)
	var behindSeed atomic.Pointer[faultRun]
	behindSeed.Store(r)
	subjects := r.connectAt(reading, tasks, func(c *subject) site {
		return site{addrs: []string{seed}, dial: func(ctx context.Context, network, addr string) (net.Conn, error) {
			if addr == seed {
				addr = behindSeed.Load().sickAddr()
			}
			return c.net.Dial(ctx, network, addr)
		}}
	})
	behindSeed.Store(moved)
	together(subjects, func(c *subject) {
		defer c.close()
		for _, addr := range r.cluster.Addrs() {
			c.net.DropPackets(addr)
		}
		report(c, "%s", c.recovery(tasks))
	})
}
