package main

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch"
)

// measureScan compares Scan with go-redis's ForEachMaster, which also asks every
// primary at once, but misses keys that move meanwhile.
func (s *session) measureScan() {
	const count = 1000 // our default
	few := *s
	few.rounds = min(s.rounds, 9)
	printTable("Scan", []string{"Scan", "redisbatch Open, ms", "go-redis ForEachMaster, ms", "Its time over ours"}, []cell{
		{name: "300,000 keys", keys: 300_000},
		{name: "300,000 keys, 2 ms away", keys: 300_000, latency: 2 * time.Millisecond},
	}, func(c cell) []string {
		at := s.site(c)
		client, closeClient := newClient(at)
		defer closeClient()
		rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: at.addrs, Dialer: at.dial})
		defer rdb.Close()
		store(s.ctx, client, c.tasks(0))

		// A server may repeat a key while its table grows, so more is not wrong.
		verifyCount := func(found int) error {
			if found < c.keys {
				return fmt.Errorf("the scan found %d keys of %d", found, c.keys)
			}
			return nil
		}
		ours := &entrant{once: []batch{func(ctx context.Context) error {
			found := 0
			for keys, err := range client.Scan(ctx, redisbatch.ScanOptions{}) {
				check(err)
				found += len(keys)
			}
			return verifyCount(found)
		}}}
		theirs := &entrant{once: []batch{func(ctx context.Context) error {
			var found atomic.Int64
			check(rdb.ForEachMaster(ctx, func(ctx context.Context, node *redis.Client) error {
				for cursor := uint64(0); ; {
					keys, next, err := node.Scan(ctx, cursor, "", count).Result()
					found.Add(int64(len(keys)))
					if cursor = next; err != nil || cursor == 0 {
						return err
					}
				}
			}))
			return verifyCount(int(found.Load()))
		}}}
		few.race([]*entrant{ours, theirs})
		return []string{
			c.name, fmt.Sprintf("%.0f", ours.median().wall/1000), fmt.Sprintf("%.0f", theirs.median().wall/1000),
			fmt.Sprintf("%.2f", theirs.timeOver(ours)),
		}
	})
}
