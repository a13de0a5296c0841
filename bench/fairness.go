package main

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// measureFairness times 16-key reads, a millisecond apart, while another caller
// of the same client reads 100,000 keys again and again.
func (s *session) measureFairness() {
	small, large := cell{keys: 16}, cell{keys: 100_000}
	at := s.site(large)
	smallTasks, largeTasks := small.tasks(0), large.tasks(1)
	loader, closeLoader := newClient(at)
	defer closeLoader()
	store(s.ctx, loader, smallTasks)
	store(s.ctx, loader, largeTasks)

	type mix struct {
		contender
		latencies []float64
		streamed  int
		elapsed   time.Duration
	}
	mixes := []*mix{{contender: ours(at, large)}, {contender: goRedisPipeline(at, large)}}
	for round := range min(s.rounds, 30) + 1 {
		for _, m := range mixes {
			if round == 1 { // the first was to warm up
				*m = mix{contender: m.contender}
			}
			readSmall, readLarge := m.prepare(smallTasks), m.prepare(largeTasks)
			var (
				streamer sync.WaitGroup
				over     atomic.Bool
			)
			start := time.Now()
			streamer.Go(func() {
				for ; !over.Load(); m.streamed += large.keys {
					check(readLarge(s.ctx))
				}
			})
			for time.Since(start) < 10*s.slice {
				time.Sleep(time.Millisecond)
				called := time.Now()
				check(readSmall(s.ctx))
				m.latencies = append(m.latencies, microseconds(time.Since(called)))
			}
			over.Store(true)
			streamer.Wait()
			m.elapsed += time.Since(start)
		}
	}
	printTable("Fairness: 16-key reads beside a stream of 100,000-key reads",
		[]string{"Client", "Calls", "p50, µs", "p99, µs", "Streamed keys per ms"}, mixes, func(m *mix) []string {
			m.close()
			return []string{
				m.name, fmt.Sprint(len(m.latencies)), fmt.Sprintf("%.0f", quantile(m.latencies, 0.5)),
				fmt.Sprintf("%.0f", quantile(m.latencies, 0.99)), fmt.Sprint(int64(m.streamed) / m.elapsed.Milliseconds()),
			}
		})
}
