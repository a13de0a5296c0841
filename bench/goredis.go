package main

import (
	"context"
	"errors"
	"sync"

	"github.com/redis/go-redis/v9"
)

// newGoRedis returns a client with a connection for every caller.
func newGoRedis(at site, c cell) redis.UniversalClient {
	opts := at.options()
	opts.PipelinePoolSize = max(c.callers, 10)
	return redis.NewUniversalClient(opts)
}

var autoPipelineTunings = map[string]*redis.AutoPipelineOptions{
	"":            nil,
	"unordered":   {Unordered: true, MaxConcurrentBatches: 4, MaxBatchSize: 1000},
	"full duplex": {FullDuplex: true},
}

func goRedisContenders(at site, c cell) []contender {
	if c.byHand {
		return []contender{goRedisTransactions(at, c)}
	}
	if c.action == hsetWithExpire { // the cluster client has no way to batch transactions on several slots
		return nil
	}
	all := []contender{goRedisPipeline(at, c)}
	for tuning, opts := range autoPipelineTunings {
		rdb := newGoRedis(at, c)
		auto := must(rdb.AsyncAutoPipelineWithOptions(opts))
		all = append(all, contender{nameAuto, tuning, func(tasks []task) batch {
			return goRedisBatch(c, tasks, func() (goRedisCommands, func(context.Context) error) {
				return auto, func(context.Context) error { return nil }
			})
		}, func() { check(errors.Join(auto.Close(), rdb.Close())) }})
	}
	if c.action == get && c.keys <= 1000 {
		all = append(all, getLoop(at, c))
		if at.isCluster() {
			all = append(all, crossSlotMGet(at, c))
		}
	}
	return all
}

func goRedisPipeline(at site, c cell) contender {
	rdb := newGoRedis(at, c)
	return contender{namePipeline, "", func(tasks []task) batch {
		return goRedisBatch(c, tasks, func() (goRedisCommands, func(context.Context) error) {
			pipe := rdb.Pipeline()
			return pipe, func(ctx context.Context) error {
				_, err := pipe.Exec(ctx)
				return err
			}
		})
	}, func() { check(rdb.Close()) }}
}

// goRedisTransactions sends MULTI and EXEC itself, on a plain pipeline to each
// node. A cluster's TxPipeline takes only one slot, and so a round trip for each
// key. This way is much faster, although it follows no redirect.
func goRedisTransactions(at site, c cell) contender {
	rdb := newGoRedis(at, c).(*redis.ClusterClient)
	return contender{namePipeline, "", func(tasks []task) batch {
		execs := make([]*redis.Cmd, len(tasks))
		return func(ctx context.Context) (err error) {
			pipes := map[*redis.Client]redis.Pipeliner{}
			for i := range tasks {
				t, node := &tasks[i], must(rdb.MasterForKey(ctx, tasks[i].key))
				if pipes[node] == nil {
					pipes[node] = node.Pipeline()
				}
				pipe := pipes[node]
				pipe.Do(ctx, "multi")
				pipe.Do(ctx, "hset", t.key, fields[0], t.value)
				pipe.Do(ctx, "expire", t.key, int(ttl.Seconds()))
				execs[i] = pipe.Do(ctx, "exec")
			}
			var nodes sync.WaitGroup
			for _, pipe := range pipes {
				nodes.Go(func() { must(pipe.Exec(ctx)) })
			}
			nodes.Wait()
			for i := 0; i < len(tasks) && err == nil; i++ {
				replies, _ := execs[i].Slice()
				err = verify(&tasks[i], len(replies) == 2 && replies[1] == int64(1), "")
			}
			return err
		}
	}, func() { check(rdb.Close()) }}
}

type goRedisCommands interface {
	redis.StringCmdable
	HMGet(ctx context.Context, key string, fields ...string) *redis.SliceCmd
	Unlink(ctx context.Context, keys ...string) *redis.IntCmd
}

// goRedisBatch queues commands on what begin returns, flushes, and reads them.
func goRedisBatch(c cell, tasks []task, begin func() (goRedisCommands, func(context.Context) error)) batch {
	if c.groups() {
		groups := map[string]*tagGroup{}
		return func(ctx context.Context) error {
			queue, flush := begin()
			groupByTag(tasks, groups)
			cmds := make(map[*tagGroup]*redis.SliceCmd, len(groups))
			for _, group := range groups {
				cmds[group] = queue.MGet(ctx, group.keys...)
			}
			err := flush(ctx)
			for group, cmd := range cmds {
				err = errors.Join(err, verifyMGet(cmd, group.tasks))
			}
			return err
		}
	}
	cmds := make([]redis.Cmder, len(tasks))
	return func(ctx context.Context) error {
		queue, flush := begin()
		for i := range tasks {
			switch t := &tasks[i]; t.action {
			case get:
				cmds[i] = queue.Get(ctx, t.key)
			case put:
				cmds[i] = queue.Set(ctx, t.key, t.value, 0)
			case putWithTTL:
				cmds[i] = queue.Set(ctx, t.key, t.value, ttl)
			case hmget:
				cmds[i] = queue.HMGet(ctx, t.key, fields[:]...)
			default:
				cmds[i] = queue.Unlink(ctx, t.key)
			}
		}
		err := flush(ctx)
		for i := 0; i < len(tasks) && err == nil; i++ {
			switch cmd := cmds[i].(type) {
			case *redis.StringCmd:
				err = verify(&tasks[i], cmd.Err() == nil, cmd.Val())
			case *redis.StatusCmd:
				err = verify(&tasks[i], cmd.Val() == "OK", "")
			case *redis.SliceCmd:
				err = verifyRow(&tasks[i], cmd.Val(), func(field any) string { return field.(string) })
			case *redis.IntCmd:
				err = verify(&tasks[i], cmd.Val() == 1, "")
			}
		}
		return err
	}
}

func verifyMGet(cmd *redis.SliceCmd, tasks []*task) error {
	values, err := cmd.Result()
	for i := 0; i < len(tasks) && err == nil; i++ {
		value, ok := values[i].(string)
		err = verify(tasks[i], ok, value)
	}
	return err
}

func getLoop(at site, c cell) contender {
	rdb := newGoRedis(at, c)
	return contender{nameLoop, "", func(tasks []task) batch {
		return func(ctx context.Context) (err error) {
			for i := 0; i < len(tasks) && err == nil; i++ {
				cmd := rdb.Get(ctx, tasks[i].key)
				err = verify(&tasks[i], cmd.Err() == nil, cmd.Val())
			}
			return err
		}
	}, func() { check(rdb.Close()) }}
}

func crossSlotMGet(at site, c cell) contender {
	rdb := newGoRedis(at, c).(*redis.ClusterClient)
	rdb.SetCommandInfoResolver(rdb.NewDynamicResolver())
	return contender{nameCrossSlot, "", func(tasks []task) batch {
		keys, all := keysOf(tasks), make([]*task, len(tasks))
		for i := range tasks {
			all[i] = &tasks[i]
		}
		return func(ctx context.Context) error { return verifyMGet(rdb.MGet(ctx, keys...), all) }
	}, func() { check(rdb.Close()) }}
}
