package main

import (
	"fmt"

	"github.com/redisbatch/redisbatch"
)

// measureTags compares redisbatch with itself, with and without hash tags.
func (s *session) measureTags() {
	counts := []int{12, 64, 256}
	printTable("Tags: µs per batch (speed-up over untagged)", []string{"Batch", "Untagged", "12 tags", "64 tags", "256 tags"}, []cell{
		{name: "get 1,000", keys: 1000},
		{name: "get 10,000", keys: 10_000},
		{name: "get 16", keys: 16},
		{name: "get 1,000 of 4 KiB", keys: 1000, valueSize: 4096},
		{name: "put 1,000", keys: 1000, action: put},
		{name: "put 1,000 with a TTL", keys: 1000, action: putWithTTL},
	}, func(c cell) []string {
		at := s.site(c)
		loader, closeLoader := newClient(at)
		defer closeLoader()
		client := ours(at, c)
		defer client.close()
		var entrants []*entrant
		for _, c.tags = range append([]int{0}, counts...) {
			tasks := c.tasks(0)
			store(s.ctx, loader, tasks)
			entrants = append(entrants, &entrant{callers: []batch{client.prepare(tasks)}})
		}
		s.race(entrants)
		row := []string{c.name, fmt.Sprintf("%.0f", entrants[0].median().wall)}
		for _, e := range entrants[1:] {
			row = append(row, fmt.Sprintf("%.0f (%.2f)", e.median().wall, entrants[0].timeOver(e)))
		}
		return row
	})

	keys := keysOf(cell{keys: 1_000_000}.tasks(0))
	printTable("Tags: keys on the fullest primary, above the mean", []string{"Primaries", "12 tags", "64 tags", "256 tags", "1,024 tags"},
		[]int{3, 5, 12}, func(primaries int) []string {
			row := []string{fmt.Sprint(primaries)}
			for _, count := range append(counts, 1024) {
				row = append(row, fmt.Sprintf("%.1f%%", 100*imbalance(keys, count, primaries)))
			}
			return row
		})
}

// imbalance places keys on primaries that own equal, consecutive ranges.
func imbalance(keys []string, tags, primaries int) float64 {
	set := must(redisbatch.SpreadTags("app:%d", tags))
	held, most := make([]int, primaries), 0
	for _, key := range keys {
		primary := redisbatch.Slot(set.Key(key)) * primaries / redisbatch.NumSlots
		held[primary]++
		most = max(most, held[primary])
	}
	return float64(most*primaries)/float64(len(keys)) - 1
}
