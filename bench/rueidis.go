package main

import (
	"context"
	"crypto/tls"
	"net"
	"sync"
	"time"

	"github.com/redis/rueidis"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
)

func newRueidis(at site, opts rueidis.ClientOption) rueidis.Client {
	opts.InitAddress, opts.DisableCache = at.addrs, true
	opts.TLSConfig = at.tls // It then takes the TLS ports from CLUSTER SHARDS.
	if at.deployment == behindSentinel {
		opts.InitAddress, opts.Sentinel.MasterSet = at.sentinels, realcluster.MasterName
	}
	opts.DialCtxFn = func(ctx context.Context, addr string, _ *net.Dialer, _ *tls.Config) (net.Conn, error) {
		return at.dial(ctx, "tcp", addr)
	}
	return must(rueidis.NewClient(opts))
}

func rueidisTunings(c cell) map[string]rueidis.ClientOption {
	tunings := map[string]rueidis.ClientOption{"": {}}
	if c.callers > 1 {
		tunings["MaxFlushDelay"] = rueidis.ClientOption{MaxFlushDelay: 20 * time.Microsecond}
		tunings["PipelineMultiplex"] = rueidis.ClientOption{PipelineMultiplex: 2}
		if c.on >= singleServer { // where the default is four connections
			tunings["PipelineMultiplex"] = rueidis.ClientOption{PipelineMultiplex: -1}
		}
	}
	return tunings
}

func rueidisContenders(at site, c cell) (all []contender) {
	for tuning, opts := range rueidisTunings(c) {
		client := newRueidis(at, opts)
		doMulti := rueidisDoMulti
		switch {
		case c.groups():
			doMulti = rueidisDoMultiByTag
		case c.byHand:
			doMulti = func(client rueidis.Client, tasks []task) batch { return rueidisTransactionsByHand(client, at, tasks) }
		case c.action == hsetWithExpire:
			doMulti = rueidisTransactions
		}
		all = append(all, contender{nameDoMulti, tuning, func(tasks []task) batch { return doMulti(client, tasks) }, client.Close})
		if c.action == get {
			client := newRueidis(at, opts)
			all = append(all, contender{nameMGet, tuning, func(tasks []task) batch { return rueidisMGet(client, tasks) }, client.Close})
		}
	}
	return all
}

func rueidisDoMulti(client rueidis.Client, tasks []task) batch {
	cmds := make(rueidis.Commands, len(tasks))
	return func(ctx context.Context) (err error) {
		for i := range tasks {
			switch t := &tasks[i]; t.action {
			case get:
				cmds[i] = client.B().Get().Key(t.key).Build()
			case put:
				cmds[i] = client.B().Set().Key(t.key).Value(t.value).Build()
			case putWithTTL:
				cmds[i] = client.B().Set().Key(t.key).Value(t.value).Ex(ttl).Build()
			case hmget:
				cmds[i] = client.B().Hmget().Key(t.key).Field(fields[:]...).Build()
			default:
				cmds[i] = client.B().Unlink().Key(t.key).Build()
			}
		}
		replies := client.DoMulti(ctx, cmds...)
		for i := 0; i < len(tasks) && err == nil; i++ {
			switch tasks[i].action {
			case del:
				n, _ := replies[i].ToInt64()
				err = verify(&tasks[i], n == 1, "")
			case hmget:
				row, _ := replies[i].ToArray()
				err = verifyRow(&tasks[i], row, func(field rueidis.RedisMessage) string { return must(field.ToString()) })
			default:
				value, replyErr := replies[i].ToString()
				err = verify(&tasks[i], replyErr == nil, value)
			}
		}
		return err
	}
}

func rueidisTransactions(client rueidis.Client, tasks []task) batch {
	cmds := make(rueidis.Commands, 0, 4*len(tasks))
	return func(ctx context.Context) error {
		cmds = cmds[:0]
		for i := range tasks {
			cmds = appendTransaction(cmds, client.B(), &tasks[i])
			// The cluster client takes MULTIs for several slots only if it is told the slot of each.
			multi, exec := &cmds[len(cmds)-4], &cmds[len(cmds)-1]
			*multi, *exec = multi.SetSlot(tasks[i].key), exec.SetSlot(tasks[i].key)
		}
		replies := client.DoMulti(ctx, cmds...)
		for i := range tasks {
			checkTransaction(&tasks[i], &replies[4*i+3])
		}
		return nil
	}
}

func appendTransaction(cmds rueidis.Commands, b rueidis.Builder, t *task) rueidis.Commands {
	return append(cmds, b.Multi().Build(), b.Hset().Key(t.key).FieldValue().FieldValue(fields[0], t.value).Build(),
		b.Expire().Key(t.key).Seconds(int64(ttl.Seconds())).Build(), b.Exec().Build())
}

func checkTransaction(t *task, exec *rueidis.RedisResult) {
	parts := must(exec.ToArray())
	check(verify(t, len(parts) == 2 && must(parts[1].ToInt64()) == 1, ""))
}

// rueidisTransactionsByHand buckets the keys itself, and builds each node's
// commands on a goroutine of their own.
func rueidisTransactionsByHand(client rueidis.Client, at site, tasks []task) batch {
	var nodeOfSlot [redisbatch.NumSlots]uint8
	for _, t := range tasks {
		nodeOfSlot[redisbatch.Slot(t.key)] = uint8(at.nodeOf(t.key))
	}
	nodes := client.Nodes()
	buckets, buffers := make([][]*task, len(at.addrs)), make([]rueidis.Commands, len(at.addrs))
	for n := range buffers {
		buffers[n] = make(rueidis.Commands, 0, 4*len(tasks))
	}
	return func(ctx context.Context) error {
		for i := range tasks {
			bucket := &buckets[nodeOfSlot[redisbatch.Slot(tasks[i].key)]]
			*bucket = append(*bucket, &tasks[i])
		}
		var sending sync.WaitGroup
		for n, tasks := range buckets {
			buckets[n] = tasks[:0]
			sending.Go(func() {
				node := nodes[at.addrs[n]]
				cmds := buffers[n]
				for _, t := range tasks {
					cmds = appendTransaction(cmds, node.B(), t)
				}
				replies := node.DoMulti(ctx, cmds...)
				for i, t := range tasks {
					checkTransaction(t, &replies[4*i+3])
				}
			})
		}
		sending.Wait()
		return nil
	}
}

func rueidisDoMultiByTag(client rueidis.Client, tasks []task) batch {
	groups := map[string]*tagGroup{}
	return func(ctx context.Context) error {
		groupByTag(tasks, groups)
		cmds, order := make(rueidis.Commands, 0, len(groups)), make([]*tagGroup, 0, len(groups))
		for _, group := range groups {
			cmds, order = append(cmds, client.B().Mget().Key(group.keys...).Build()), append(order, group)
		}
		for g, reply := range client.DoMulti(ctx, cmds...) {
			values, err := reply.ToArray()
			for i := 0; i < len(order[g].tasks) && err == nil; i++ {
				err = verifyMessage(order[g].tasks[i], &values[i])
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
}

func rueidisMGet(client rueidis.Client, tasks []task) batch {
	keys := keysOf(tasks)
	return func(ctx context.Context) error {
		values, err := rueidis.MGet(client, ctx, keys)
		for i := 0; i < len(tasks) && err == nil; i++ {
			message := values[keys[i]]
			err = verifyMessage(&tasks[i], &message)
		}
		return err
	}
}

func verifyMessage(t *task, message *rueidis.RedisMessage) error {
	value, err := message.ToString()
	return verify(t, err == nil, value)
}
