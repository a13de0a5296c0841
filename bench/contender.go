package main

import (
	"context"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch"
)

// A batch runs its tasks once and checks every answer.
type batch func(ctx context.Context) error

// A contender is one client, set up in one way. Several may share a name; the
// best of them in a cell stands for that name.
type contender struct {
	name, tuning string
	prepare      func(tasks []task) batch // may shape the input, but builds no command
	close        func()
}

const (
	nameOurs       = "redisbatch Open"
	nameDoOne      = "redisbatch DoOne"
	nameNew        = "redisbatch New"
	namePipeline   = "go-redis pipeline"
	nameAuto       = "go-redis AsyncAutoPipeline"
	nameDoMulti    = "rueidis DoMulti"
	nameDo         = "rueidis Do"
	nameMGet       = "rueidis MGet"
	nameLoop       = "loop of GETs"
	nameCrossSlot  = "go-redis cross-slot MGET"
	nameRawSockets = "raw sockets"
)

// newClient returns a Client from Open with the default options.
func newClient(at site) (client *redisbatch.Client, closeClient func()) {
	client = must(redisbatch.OpenUniversal(at.options(), nil))
	return client, func() { check(client.Close()) }
}

func ours(at site, c cell) contender {
	client, closeClient := newClient(at)
	return contenderOf(nameOurs, client, closeClient, c)
}

func oursOnGoRedis(at site, c cell) contender {
	rdb := redis.NewUniversalClient(at.options())
	return contenderOf(nameNew, must(redisbatch.New(rdb, nil)), func() { check(rdb.Close()) }, c)
}

func contenderOf(name string, client *redisbatch.Client, closeClient func(), c cell) contender {
	return contender{name: name, close: closeClient, prepare: func(tasks []task) batch {
		if c.action.onHashes() {
			return hashBatch(client, tasks)
		}
		call := callOf(client, c.action, tasks)
		return func(ctx context.Context) error {
			results, err := call(ctx)
			for i := 0; i < len(tasks) && err == nil; i++ {
				err = verify(&tasks[i], results[i].Status == redisbatch.OK, results[i].Value)
			}
			return err
		}
	}}
}

func callOf(client *redisbatch.Client, what action, tasks []task) func(context.Context) ([]redisbatch.Result, error) {
	switch what {
	case get:
		keys := keysOf(tasks)
		return func(ctx context.Context) ([]redisbatch.Result, error) { return client.GetMany(ctx, keys) }
	case del:
		keys := keysOf(tasks)
		return func(ctx context.Context) ([]redisbatch.Result, error) { return client.DeleteMany(ctx, keys) }
	case put, putWithTTL:
		items := itemsOf(tasks)
		return func(ctx context.Context) ([]redisbatch.Result, error) { return client.PutMany(ctx, items) }
	}
	ops := make([]redisbatch.Op, len(tasks))
	for i, item := range itemsOf(tasks) {
		if ops[i] = redisbatch.Get(item.Key); tasks[i].action != get {
			ops[i] = redisbatch.Put(item.Key, item.Value, item.TTL)
		}
	}
	return func(ctx context.Context) ([]redisbatch.Result, error) { return client.Do(ctx, ops) }
}

// hashBatch builds its ops each time, as the peers build their commands.
func hashBatch(client *redisbatch.Client, tasks []task) batch {
	ops := make([]redisbatch.Op, len(tasks))
	return func(ctx context.Context) error {
		for i := range tasks {
			if t := &tasks[i]; t.action == hmget {
				ops[i] = redisbatch.Command("HMGET", t.key, fields[:])
			} else {
				ops[i] = redisbatch.Atomic(redisbatch.Command("HSET", t.key, fields[0], t.value), redisbatch.Expire(t.key, ttl))
			}
		}
		results, err := client.Do(ctx, ops)
		for i := 0; i < len(tasks) && err == nil; i++ {
			if tasks[i].action == hmget {
				err = verifyRow(&tasks[i], results[i].Reply.List(), redisbatch.Reply.Bytes)
			} else {
				parts := results[i].Parts()
				err = verify(&tasks[i], len(parts) == 2 && parts[1].Status == redisbatch.OK, "")
			}
		}
		return err
	}
}
