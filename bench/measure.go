package main

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// A sample is the cost of one batch, averaged over a round. With several
// callers, wall is the inverse of their joint throughput.
type sample struct {
	wall, cpu     float64 // microseconds
	allocs, bytes float64
}

// An entrant is something to be timed, and its samples, one for each round.
type entrant struct {
	name, tuning string
	callers      []batch // run at once, each again and again
	once         []batch // or else these run once each, in turn
	reset        func()  // runs before each round, untimed; may be nil
	samples      []sample
}

// race runs the entrants in interleaved rounds, in a new order each round,
// after one round of warming up.
func (s *session) race(entrants []*entrant) {
	for round := range s.rounds + 1 {
		for _, i := range rand.Perm(len(entrants)) {
			e := entrants[i]
			if sample := s.runRound(e); round > 0 {
				e.samples = append(e.samples, sample)
			}
		}
	}
}

func (s *session) runRound(e *entrant) sample {
	if e.reset != nil {
		e.reset()
	}
	return measure(func() int {
		for _, batch := range e.once {
			check(batch(s.ctx))
		}
		var (
			callers sync.WaitGroup
			batches atomic.Int64
		)
		end := time.Now().Add(s.slice)
		for _, batch := range e.callers {
			callers.Go(func() {
				for first := true; first || time.Now().Before(end); first = false {
					check(batch(s.ctx))
					batches.Add(1)
				}
			})
		}
		callers.Wait()
		return len(e.once) + int(batches.Load())
	})
}

// measure returns the cost of each of the batches that run reports.
func measure(run func() (batches int)) sample {
	runtime.GC() // so that nobody pays for another's garbage
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	cpu, start := cpuTime(), time.Now()
	n := float64(run())
	wall, cpu := time.Since(start), cpuTime()-cpu
	runtime.ReadMemStats(&after)
	return sample{
		wall: microseconds(wall) / n, cpu: microseconds(cpu) / n,
		allocs: float64(after.Mallocs-before.Mallocs) / n, bytes: float64(after.TotalAlloc-before.TotalAlloc) / n,
	}
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

// cpuTime is this process's, so it leaves the servers out.
func cpuTime() time.Duration {
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func quantile(values []float64, q float64) float64 {
	return slices.Sorted(slices.Values(values))[int(q*float64(len(values)))]
}

func (e *entrant) medianOf(value func(round int, s sample) float64) float64 {
	values := make([]float64, len(e.samples))
	for round, sample := range e.samples {
		values[round] = value(round, sample)
	}
	return quantile(values, 0.5)
}

func (e *entrant) median() sample {
	return sample{
		wall:   e.medianOf(func(_ int, s sample) float64 { return s.wall }),
		cpu:    e.medianOf(func(_ int, s sample) float64 { return s.cpu }),
		allocs: e.medianOf(func(_ int, s sample) float64 { return s.allocs }),
		bytes:  e.medianOf(func(_ int, s sample) float64 { return s.bytes }),
	}
}

// timeOver is the median, over the rounds, of e's time divided by base's.
func (e *entrant) timeOver(base *entrant) float64 {
	return e.medianOf(func(round int, s sample) float64 { return s.wall / base.samples[round].wall })
}
