package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
)

// A putFunc stores one key.
type putFunc func(ctx context.Context, key string) error

// plannedFailover has every contender write through the same failovers, and counts the
// acknowledged writes that the new primary lacks.
func (r *faultRun) plannedFailover() {
	const failovers = 3
	report := r.addRow("A planned Sentinel failover, three times, at 500 writes a second: acknowledged writes that are lost")
	lost := make([][]int, len(r.contenders))
	failed := make([][]int, len(r.contenders))
	for range failovers {
		group := must(realcluster.StartSentinels(realcluster.SentinelConfig{Sentinels: 3}))
		var writers sync.WaitGroup
		successor := group.Replica().Admin()
		for i, contender := range r.contenders {
			if contender.readsOnly {
				continue
			}
			put, closeClient := connectToSentinels(contender.name, group.Addrs())
			check(put(r.ctx, "warm"))
			writers.Go(func() {
				defer closeClient()
				acknowledged, failures := writeSteadily(r.ctx, put, strconv.Itoa(i))
				lost[i] = append(lost[i], len(acknowledged)-int(must(successor.Exists(r.ctx, acknowledged...).Result())))
				failed[i] = append(failed[i], failures)
			})
		}
		time.Sleep(2500 * time.Millisecond) // The Sentinels find each other.
		check(group.Failover())
		writers.Wait()
		group.Close()
	}
	for i := range r.contenders {
		if lost[i] != nil {
			report(&subject{column: 1 + i}, "%s lost; %s failed", spanOf(lost[i]), spanOf(failed[i]))
		}
	}
}

// writeSteadily starts a write every 2 ms for 7 s, however the earlier ones fare.
func writeSteadily(ctx context.Context, put putFunc, prefix string) (acknowledged []string, failures int) {
	const writes, interval = 3500, 2 * time.Millisecond
	keys := make([]string, writes)
	var calls sync.WaitGroup
	start := time.Now()
	for i := range keys {
		time.Sleep(time.Until(start.Add(time.Duration(i) * interval)))
		calls.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, faultDeadline)
			defer cancel()
			if key := fmt.Sprint(prefix, ":", i); put(ctx, key) == nil {
				keys[i] = key
			}
		})
	}
	calls.Wait()
	acknowledged = slices.DeleteFunc(keys, func(key string) bool { return key == "" })
	return acknowledged, writes - len(acknowledged)
}

// connectToSentinels returns the contender's own way to follow Sentinel.
func connectToSentinels(contender string, sentinels []string) (put putFunc, closeClient func()) {
	putOurs := func(client *redisbatch.Client) putFunc {
		return func(ctx context.Context, key string) error { return client.DoOne(ctx, redisbatch.Put(key, nil, 0)).Err }
	}
	switch {
	case strings.Contains(contender, "`Open`"):
		client := must(redisbatch.OpenUniversal(&redis.UniversalOptions{MasterName: realcluster.MasterName, Addrs: sentinels}, nil))
		return putOurs(client), func() { check(client.Close()) }
	case strings.HasPrefix(contender, "rueidis"):
		client := must(rueidis.NewClient(rueidis.ClientOption{
			InitAddress: sentinels, DisableCache: true, Sentinel: rueidis.SentinelOption{MasterSet: realcluster.MasterName},
		}))
		return func(ctx context.Context, key string) error {
			return client.Do(ctx, client.B().Set().Key(key).Value("").Build()).Error()
		}, client.Close
	}
	rdb := redis.NewFailoverClient(&redis.FailoverOptions{
		MasterName: realcluster.MasterName, SentinelAddrs: sentinels, ContextTimeoutEnabled: strings.Contains(contender, "ContextTimeoutEnabled"),
	})
	put = func(ctx context.Context, key string) error { return rdb.Set(ctx, key, "", 0).Err() }
	if strings.Contains(contender, "`New`") {
		put = putOurs(must(redisbatch.New(rdb, nil)))
	}
	return put, func() { _ = rdb.Close() }
}

func spanOf(counts []int) string {
	least, most := slices.Min(counts), slices.Max(counts)
	if least == most {
		return strconv.Itoa(least)
	}
	return fmt.Sprint(least, " to ", most)
}
