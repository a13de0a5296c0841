package main

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// capacity is how many calls a second the sick node can take.
	capacity     = 500
	keysPerCall  = 10
	overloadTime = 3 * time.Second
)

// overload offers a multiple of what the sick node's link can carry. It counts
// from the first call, so the time that a client takes to adapt is held against it.
func overload(what verb, factor float64) func(*faultRun) {
	return func(r *faultRun) {
		tasks := r.tasks(keysPerCall, 1000, true)
		key, value := tasks[0].key, tasks[0].value
		label, bytesPerKey := "reads", len(bulk(value))
		if what == writing {
			label, bytesPerKey = "writes", len("*3\r\n"+bulk("SET")+bulk(key)+bulk(value))
		}
		report := r.addRow(fmt.Sprintf("A link for %d calls a second is offered %.0f %s of 1 kB values", capacity, factor*capacity, label))
		calls := int(factor * capacity * overloadTime.Seconds())
		measure := func(c *subject) {
			c.net.SetBandwidth(r.sickAddr(), capacity*keysPerCall*bytesPerKey)
			end := time.Now().Add(overloadTime)
			wait := c.offer(calls, overloadTime/time.Duration(calls), what, tasks)
			time.Sleep(faultDeadline)
			c.net.Heal(r.sickAddr())

			succeeded, inDoubt := 0, 0
			for _, a := range wait() {
				if a.succeeded && a.end.Before(end) {
					succeeded++
				}
				inDoubt += a.unknown + a.errors
			}
			if what == writing {
				report(c, "%.0f%%; %.1f%% of writes in doubt", shareOfCapacity(succeeded), percent(inDoubt, calls*keysPerCall))
			} else {
				report(c, "%.0f%%", shareOfCapacity(succeeded))
			}
			c.close()
		}
		// Each has a link of its own. Together they offer no more than one does at five times.
		for some := range slices.Chunk(r.connect(what, tasks), min(int(5/factor), 3)) {
			together(some, measure)
		}
	}
}

// crowd has each caller read again after a success, and after a failure once its
// deadline has passed, so a client that fails fast is offered no more than others.
func (r *faultRun) crowd() {
	const callers, deadline = 3000, 100 * time.Millisecond
	report := r.addRow(fmt.Sprintf("A node that runs %d calls a second has 3,000 readers with 100 ms deadlines", capacity))
	tasks := r.tasks(keysPerCall, 64, true)
	for _, c := range r.connect(reading, tasks) {
		c.net.SetServiceTime(r.sickAddr(), time.Second/(capacity*keysPerCall))
		r.cluster.ResetCounts()
		var (
			all       sync.WaitGroup
			succeeded atomic.Int64
		)
		end := time.Now().Add(overloadTime)
		for i := range callers {
			all.Go(func() {
				time.Sleep(deadline * time.Duration(i) / callers)
				for time.Now().Before(end) {
					if a := c.try(deadline, reading, tasks); a.succeeded && a.end.Before(end) {
						succeeded.Add(1)
					} else {
						time.Sleep(time.Until(a.start.Add(deadline)))
					}
				}
			})
		}
		time.Sleep(time.Until(end))
		ran := r.cluster.CommandCount(0, "get") + r.cluster.CommandCount(0, "mget")
		c.net.Heal(r.sickAddr())
		all.Wait()
		n := int(succeeded.Load())
		report(c, "%.0f%%; %.0f%% of the reads that ran were wasted", shareOfCapacity(n), percent(ran-n*keysPerCall, ran))
		c.close()
	}
}

func (r *faultRun) tinyBesideLarge() {
	const tinyReads = 150
	report := r.addRow("12 callers read 20 x 1 MiB at 50 MB/s: 150 one-key reads beside them")
	tiny, large := r.tasks(1, 64, true), r.tasks(20, 1<<20, true)
	for _, c := range r.connect(reading, tiny) {
		c.net.SetBandwidth(r.sickAddr(), 50e6)
		ctx, stop := context.WithCancel(r.ctx)
		var streams sync.WaitGroup
		for range 12 {
			streams.Go(func() {
				for ctx.Err() == nil {
					c.call(ctx, reading, large)
				}
			})
			time.Sleep(5 * time.Millisecond) // callers do not arrive in one instant
		}
		wait := c.offer(tinyReads, 15*time.Millisecond, reading, tiny)
		time.Sleep(faultDeadline)
		stop()
		c.net.Heal(r.sickAddr())
		attempts := wait()
		streams.Wait()
		report(c, "%d fail; median %s", failures(attempts), formatTime(medianTime(attempts)))
		c.close()
	}
}

func failures(attempts []attempt) (n int) {
	for _, a := range attempts {
		if !a.succeeded {
			n++
		}
	}
	return n
}

func bulk(s string) string { return fmt.Sprintf("$%d\r\n%s\r\n", len(s), s) }

func shareOfCapacity(calls int) float64 { return percent(calls, int(capacity*overloadTime.Seconds())) }

func percent(part, whole int) float64 { return 100 * float64(part) / float64(max(whole, 1)) }
