package main

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
)

// stallEvery suspends a node for a while in the middle of each of the next n
// periods. It returns a func that waits for the last.
func (r *faultRun) stallEvery(period time.Duration, n, node int, length time.Duration) (wait func()) {
	var staller sync.WaitGroup
	start := time.Now()
	staller.Go(func() {
		for i := range time.Duration(n) {
			time.Sleep(time.Until(start.Add(i*period + (period-length)/2)))
			check(r.cluster.Freeze(node))
			time.Sleep(length)
			check(r.cluster.Resume(node))
		}
	})
	return staller.Wait
}

func (r *faultRun) stalls() {
	const rate, seconds, deadline = 500, 4, 250 * time.Millisecond
	report := r.addRow("A node stands still for 150 ms once a second: 2,000 reads with 250 ms")
	tasks := r.tasks(3, 64, true)
	subjects := r.connect(reading, tasks)
	defer closeAll(subjects)
	defer r.stallEvery(time.Second, seconds, 0, 150*time.Millisecond)()
	together(subjects, func(c *subject) {
		report(c, "%d", failures(c.offerWithin(deadline, rate*seconds, time.Second/rate, reading, tasks)()))
	})
}

// farCluster has each call read from one node. Calls to all three would be more
// than go-redis's default pools can have in flight.
func (r *faultRun) farCluster() {
	const perNode, interval, deadline = 200, 15 * time.Millisecond, 250 * time.Millisecond
	report := r.addRow("Idle nodes are 150 ms away: 600 reads in 3 s, with 250 ms")
	tasks, byNode := r.tasks(30, 64, false), map[int][]task{}
	for _, t := range tasks {
		byNode[r.cluster.NodeOf(t.key)] = append(byNode[r.cluster.NodeOf(t.key)], t)
	}
	together(r.connect(reading, tasks), func(c *subject) {
		defer c.close()
		var (
			nodes  sync.WaitGroup
			failed atomic.Int64
		)
		for node, tasks := range byNode {
			c.net.SetLatency(r.cluster.Addrs()[node], 150*time.Millisecond)
			nodes.Go(func() {
				c.offerWithin(time.Minute, perNode/2, interval, reading, tasks)() // so that pools fill
				failed.Add(int64(failures(c.offerWithin(deadline, perNode, interval, reading, tasks)())))
			})
		}
		nodes.Wait()
		report(c, "%d", failed.Load())
	})
}

func (r *faultRun) fullNode() {
	const callers, each = 32, 10
	report := r.addRow("A node goes two over `maxclients`: 320 reads with 200 ms, by 32 callers")
	tasks := r.tasks(keysPerCall, 64, true)
	together(r.connect(reading, tasks), func(c *subject) {
		defer c.close()
		c.net.SetSendDelay(r.sickAddr(), time.Millisecond) // so that the calls overlap
		c.net.SetMaxClients(r.sickAddr(), max(c.net.OpenConns(r.sickAddr())-2, 0))
		attempts := make([]attempt, callers*each)
		var all sync.WaitGroup
		for caller := range callers {
			all.Go(func() {
				for i := range each {
					attempts[caller*each+i] = c.try(faultDeadline, reading, tasks)
				}
			})
		}
		all.Wait()
		report(c, "%d", failures(attempts))
	})
}

// pausedWrites is what a primary does during CLUSTER FAILOVER.
func (r *faultRun) pausedWrites() {
	const reads, writes, length, deadline = 950, 50, 2 * time.Second, 100 * time.Millisecond
	report := r.addRow("A node pauses writes: 950 reads with 100 ms, among 50 writes")
	tasks := r.tasks(1, 64, true)
	subjects := r.connect(writing, tasks)
	defer closeAll(subjects)
	together(subjects, func(c *subject) { c.readFor(length/10, tasks)() })
	check(r.cluster.Admin(0).Do(r.ctx, "client", "pause", (length + 3*deadline).Milliseconds(), "write").Err())
	together(subjects, func(c *subject) {
		var writer sync.WaitGroup
		defer writer.Wait()
		writer.Go(func() { c.offerWithin(deadline, writes, length/writes, writing, tasks)() })
		report(c, "%d", failures(c.offerWithin(deadline, reads, length/reads, reading, tasks)()))
	})
	check(r.cluster.Admin(0).ClientUnpause(r.ctx).Err())
}

// stallingReplica reports each client's better way of reading from replicas. It
// leaves out routing by latency, which keeps to one node of each shard, and so
// meets the stalls or not by chance.
func (r *faultRun) stallingReplica() {
	const keys, rate, period, periods = 30, 400, 300 * time.Millisecond, 6
	report := r.addRow("One replica, of six nodes, stands still for 40 ms every 300 ms")
	r.cluster = must(realcluster.Start(realcluster.Config{Replicas: 1}))
	defer r.cluster.Close()
	tasks := r.tasks(keys, 64, false)
	size := func(node int) int64 { return must(r.cluster.Admin(node).DBSize(r.ctx).Result()) }
	for primary := range 3 {
		for size(r.cluster.ReplicaOf(primary)) < size(primary) {
			time.Sleep(trickle)
		}
	}

	for i, contender := range r.contenders {
		best := time.Duration(0)
		for _, from := range contender.routings {
			c := &subject{ctx: r.ctx, column: 1 + i}
			c.call, c.close = contender.connect(site{addrs: r.cluster.Addrs(), dial: c.net.Dial}, from)
			c.offer(rate/10, time.Second/rate, reading, tasks)()
			c.warm(reading, tasks)
			r.cluster.ResetCounts()
			stalled := r.stallEvery(period, periods, r.cluster.ReplicaOf(0), 40*time.Millisecond)
			attempts := c.offerWithin(time.Second, int(periods*period*rate/time.Second), time.Second/rate, reading, tasks)()
			stalled()
			c.close()
			if failed := failures(attempts); failed > 0 {
				check(fmt.Errorf("%s failed %d reads", contender.name, failed))
			}
			if p99 := timeAt(attempts, 0.99); best == 0 || p99 < best {
				best = p99
				needed := keys * len(attempts)
				report(c, "%.1f ms; %.1f%% more reads", p99.Seconds()*1000, percent(r.readsRun()-needed, needed))
			}
		}
	}
}

// readsRun counts the reads of every node. No two keys share a slot, so an MGET is of one.
func (r *faultRun) readsRun() (n int) {
	for node := range r.cluster.Addrs() {
		n += r.cluster.CommandCount(node, "get") + r.cluster.CommandCount(node, "mget")
	}
	return n
}
