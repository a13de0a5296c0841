package main

import (
	"fmt"
	"reflect"
	"runtime"
	"slices"

	"github.com/redisbatch/redisbatch"
)

// measureGrowth compares one batch of a million keys with the same keys in a
// hundred batches of 10,000.
func (s *session) measureGrowth() {
	const keys, smallBatch = 1_000_000, 10_000
	few := *s
	few.rounds = min(s.rounds, 5)
	printTable("Growth", []string{
		"Batch", "CPU ns per key at 10,000", "At 1,000,000", "Ratio", "Bytes allocated per key, beyond the results", "KiB left in pools",
	}, []cell{
		{name: "get, scattered", keys: keys},
		{name: "get, one slot", keys: keys, tags: 1},
		{name: "put with a TTL, scattered", keys: keys, action: putWithTTL},
		{name: "put, one slot", keys: keys, tags: 1, action: put},
	}, func(c cell) []string {
		at, tasks := s.site(c), c.tasks(0)
		loader, closeLoader := newClient(at)
		store(s.ctx, loader, tasks)
		closeLoader()
		client := ours(at, c)
		defer client.close()

		small, huge := new(entrant), &entrant{once: []batch{client.prepare(tasks)}}
		for part := range slices.Chunk(tasks, smallBatch) {
			small.once = append(small.once, client.prepare(part))
		}
		few.race([]*entrant{small, huge})
		check(huge.once[0](s.ctx))
		// A pool keeps its contents through one collection, and not through two.
		withPools := liveHeap()
		kept := withPools - liveHeap()
		runtime.KeepAlive(huge)

		result := float64(reflect.TypeFor[redisbatch.Result]().Size())
		if c.action == get {
			result += float64(len(tasks[0].value))
		}
		perKeySmall, perKeyHuge := small.median().cpu*1000/smallBatch, huge.median().cpu*1000/keys
		return []string{
			c.name, fmt.Sprintf("%.0f", perKeySmall), fmt.Sprintf("%.0f", perKeyHuge), fmt.Sprintf("%.2f", perKeyHuge/perKeySmall),
			fmt.Sprintf("%.0f", huge.median().bytes/keys-result), fmt.Sprint(kept >> 10),
		}
	})
}

func liveHeap() int64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}
