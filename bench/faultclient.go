package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"

	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"

	"github.com/redisbatch/redisbatch"
)

// A verb is what a call does with each of its tasks.
type verb int

const (
	reading verb = iota
	writing
	writingIfAbsent
)

// A tally counts what a client said of the items of one call. The rest failed.
type tally struct {
	done    int // found with the right value, or written
	refused int // missing, or present already
	unknown int // writes that the client itself calls unknown
	errors  int // writes with an error that does not say whether they ran
}

// add counts an item that the server answered. A wrong value ends the run.
func add[V string | []byte](sum *tally, what verb, t *task, value V) {
	if what == reading && string(value) != t.value {
		check(fmt.Errorf("wrong answer for %s", t.key))
	}
	sum.done++
}

// addPeer counts an item of a peer, for which refusal is the error of a nil reply.
func (sum *tally) addPeer(what verb, t *task, value string, err, refusal error) {
	switch {
	case err == nil:
		add(sum, what, t, value)
	case errors.Is(err, refusal):
		sum.refused++
	case what != reading:
		sum.errors++
	}
}

// A faultCall runs one batch, and goes on after errors.
type faultCall func(ctx context.Context, what verb, tasks []task) tally

// A routing says which nodes a client reads from.
type routing int

const (
	primaries routing = iota
	replicas
	anyNode
)

// A faultContender is a way to set up a client, with default options.
type faultContender struct {
	name      string
	readsOnly bool
	routings  []routing // that it has besides primaries
	connect   func(at site, from routing) (call faultCall, closeClient func())
}

var ourRoutings, peerRoutings = []routing{replicas}, []routing{replicas, anyNode}

var faultContenders = []faultContender{
	{name: "redisbatch `Open`", routings: ourRoutings, connect: func(at site, from routing) (faultCall, func()) {
		client := must(redisbatch.Open(routedOptions(at, from), &redisbatch.Options{ReadFromReplicas: from != primaries}))
		return callOurs(client), func() { check(client.Close()) }
	}},
	{name: "redisbatch `New`", routings: ourRoutings, connect: func(at site, from routing) (faultCall, func()) {
		rdb := redis.NewClusterClient(routedOptions(at, from))
		return callOurs(must(redisbatch.New(rdb, &redisbatch.Options{ReadFromReplicas: from != primaries}))), func() { _ = rdb.Close() }
	}},
	{name: "go-redis pipeline", routings: peerRoutings, connect: func(at site, from routing) (faultCall, func()) {
		return connectPipeline(routedOptions(at, from))
	}},
	{name: "go-redis pipeline, `ContextTimeoutEnabled`", routings: peerRoutings, connect: func(at site, from routing) (faultCall, func()) {
		opts := routedOptions(at, from)
		opts.ContextTimeoutEnabled = true
		return connectPipeline(opts)
	}},
	{name: "rueidis `DoMulti`", routings: peerRoutings, connect: func(at site, from routing) (faultCall, func()) {
		client := connectRueidis(at, from)
		return callDoMulti(client), client.Close
	}},
	{name: "rueidis `MGet`", readsOnly: true, routings: peerRoutings, connect: func(at site, from routing) (faultCall, func()) {
		client := connectRueidis(at, from)
		return callMGet(client), client.Close
	}},
}

func routedOptions(at site, from routing) *redis.ClusterOptions {
	return &redis.ClusterOptions{Addrs: at.addrs, Dialer: at.dial, ReadOnly: from != primaries, RouteRandomly: from == anyNode}
}

func callOurs(client *redisbatch.Client) faultCall {
	return func(ctx context.Context, what verb, tasks []task) (sum tally) {
		ops := make([]redisbatch.Op, len(tasks))
		for i, t := range tasks {
			switch what {
			case reading:
				ops[i] = redisbatch.Get(t.key)
			case writing:
				ops[i] = redisbatch.Put(t.key, []byte(t.value), 0)
			case writingIfAbsent:
				ops[i] = redisbatch.PutIfAbsent(t.key, []byte(t.value), 0)
			}
		}
		results, _ := client.Do(ctx, ops) // the statuses say it all
		for i, result := range results {
			switch result.Status {
			case redisbatch.OK:
				add(&sum, what, &tasks[i], result.Value)
			case redisbatch.NotFound, redisbatch.Conflict:
				sum.refused++
			case redisbatch.Unknown:
				sum.unknown++
			}
		}
		return sum
	}
}

func connectPipeline(opts *redis.ClusterOptions) (faultCall, func()) {
	rdb := redis.NewClusterClient(opts)
	return func(ctx context.Context, what verb, tasks []task) (sum tally) {
		pipe := rdb.Pipeline()
		replies := make([]interface{ Result() (string, error) }, len(tasks))
		for i, t := range tasks {
			switch what {
			case reading:
				replies[i] = pipe.Get(ctx, t.key)
			case writing:
				replies[i] = pipe.Set(ctx, t.key, t.value, 0)
			case writingIfAbsent:
				replies[i] = pipe.SetArgs(ctx, t.key, t.value, redis.SetArgs{Mode: "NX"})
			}
		}
		_, execErr := pipe.Exec(ctx)
		for i, reply := range replies {
			value, err := reply.Result()
			if err == nil && value == "" { // it was never answered, as no value here is empty
				err = fmt.Errorf("no reply: %v", execErr) //nolint:errorlint // execErr may be another command's redis.Nil
			}
			sum.addPeer(what, &tasks[i], value, err, redis.Nil)
		}
		return sum
	}, func() { _ = rdb.Close() }
}

func connectRueidis(at site, from routing) rueidis.Client {
	opts := rueidis.ClientOption{
		InitAddress: at.addrs, DisableCache: true,
		DialCtxFn: func(ctx context.Context, addr string, dialer *net.Dialer, _ *tls.Config) (net.Conn, error) {
			ctx, cancel := context.WithTimeout(ctx, dialer.Timeout)
			defer cancel()
			return at.dial(ctx, "tcp", addr)
		},
	}
	if from != primaries {
		opts.SendToReplicas = func(cmd rueidis.Completed) bool { return cmd.IsReadOnly() }
	}
	if from == anyNode {
		opts.ReadNodeSelector = func(_ uint16, nodes []rueidis.NodeInfo) int { return rand.IntN(len(nodes)) }
	}
	return must(rueidis.NewClient(opts))
}

func callDoMulti(client rueidis.Client) faultCall {
	return func(ctx context.Context, what verb, tasks []task) (sum tally) {
		cmds := make(rueidis.Commands, len(tasks))
		for i, t := range tasks {
			switch what {
			case reading:
				cmds[i] = client.B().Get().Key(t.key).Build()
			case writing:
				cmds[i] = client.B().Set().Key(t.key).Value(t.value).Build()
			case writingIfAbsent:
				cmds[i] = client.B().Set().Key(t.key).Value(t.value).Nx().Build()
			}
		}
		for i, reply := range client.DoMulti(ctx, cmds...) {
			value, err := reply.ToString()
			sum.addPeer(what, &tasks[i], value, err, rueidis.Nil)
		}
		return sum
	}
}

func callMGet(client rueidis.Client) faultCall {
	return func(ctx context.Context, _ verb, tasks []task) (sum tally) {
		values, _ := rueidis.MGet(client, ctx, keysOf(tasks)) // on an error there are none
		for i := range tasks {
			if message, ok := values[tasks[i].key]; ok {
				value, err := message.ToString()
				sum.addPeer(reading, &tasks[i], value, err, rueidis.Nil)
			}
		}
		return sum
	}
}
