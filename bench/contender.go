package main

import (
	"context"
	"net"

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

// A site is the servers of a cell, and the way to reach them.
type site struct {
	addrs  []string
	nodeOf func(key string) int
	dial   func(ctx context.Context, network, addr string) (net.Conn, error)
}

func (s *session) site(c cell) site {
	cluster := s.cluster(max(c.primaries, 3))
	return site{cluster.Addrs(), cluster.NodeOf, dialerWithLatency(c.latency)}
}

const (
	nameOurs        = "redisbatch"
	namePipeline    = "go-redis pipeline"
	nameAuto        = "go-redis AsyncAutoPipeline"
	nameDoMulti     = "rueidis DoMulti"
	nameMGet        = "rueidis MGet"
	nameLoop        = "loop of GETs"
	nameCrossSlot   = "go-redis cross-slot MGET"
	nameBareSockets = "bare sockets"
)

// newClient returns redisbatch and go-redis with their default options.
func newClient(at site) (client *redisbatch.Client, closeClient func()) {
	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: at.addrs, Dialer: at.dial})
	return must(redisbatch.New(rdb, nil)), func() { check(rdb.Close()) }
}

func ours(at site, c cell) contender {
	client, closeClient := newClient(at)
	return contender{name: nameOurs, close: closeClient, prepare: func(tasks []task) batch {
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
