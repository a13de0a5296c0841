package main

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"

	"github.com/redisbatch/redisbatch"
)

func oursWithDoOne(at site) contender {
	client, closeClient := newClient(at)
	return contender{nameDoOne, "", func(tasks []task) batch {
		return func(ctx context.Context) error {
			result := client.DoOne(ctx, redisbatch.Get(tasks[0].key))
			return verify(&tasks[0], result.Status == redisbatch.OK, result.Value)
		}
	}, closeClient}
}

// oneKeyPeers returns the peers for calls that read one key, each in every way that may be its best.
func oneKeyPeers(at site, c cell) []contender {
	all := []contender{getLoop(at, c)}
	for tuning, opts := range autoPipelineTunings {
		for _, async := range []bool{false, true} {
			rdb := newGoRedis(at, c)
			open, tuning := rdb.AsyncAutoPipelineWithOptions, tuning
			if !async {
				open, tuning = rdb.AutoPipelineWithOptions, strings.TrimSuffix("blocking, "+tuning, ", ")
			}
			auto := must(open(opts))
			all = append(all, contender{nameAuto, tuning, func(tasks []task) batch { return goRedisGet(auto, &tasks[0]) },
				func() { check(errors.Join(auto.Close(), rdb.Close())) }})
		}
	}
	for tuning, opts := range rueidisTunings(c) {
		client := newRueidis(at, opts)
		all = append(all, contender{nameDo, tuning, func(tasks []task) batch { return rueidisGet(client, &tasks[0]) }, client.Close})
	}
	if c.callers <= 1 { // With a deadline, rueidis has a lone caller do its own I/O.
		client := newRueidis(at, rueidis.ClientOption{})
		ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
		all = append(all, contender{nameDo, "a deadline", func(tasks []task) batch {
			get := rueidisGet(client, &tasks[0])
			return func(context.Context) error { return get(ctx) }
		}, func() { cancel(); client.Close() }})
	}
	return all
}

func goRedisGet(client redis.StringCmdable, t *task) batch {
	return func(ctx context.Context) error {
		value, err := client.Get(ctx, t.key).Result()
		return verify(t, err == nil, value)
	}
}

func rueidisGet(client rueidis.Client, t *task) batch {
	return func(ctx context.Context) error {
		value, err := client.Do(ctx, client.B().Get().Key(t.key).Build()).ToString()
		return verify(t, err == nil, value)
	}
}
