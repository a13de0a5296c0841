package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"

	"github.com/redisbatch/redisbatch"
)

// A serviceCell is a batch as services send them: with repeated keys, conditions or scripts.
type serviceCell struct {
	cell
	needs []any // a command that the peers rely on and old servers reject; nil for none
	steps func(tasks []task) []step
}

// A step is one op of ours, and the commands with which an expert gets the same from a peer.
type step struct {
	op       func() redisbatch.Op
	commands []command
}

// A command has its key after head. Its reply must be text, if that is set, or else
// a number that count accepts.
type command struct {
	head  []string
	key   string
	tail  []string
	text  string
	count func(n int64) bool
	first bool // the number is the first element of a list
}

func is(want int64) func(int64) bool { return func(n int64) bool { return n == want } }

// counter accepts 1, 2, 3 and so on. The contenders take turns, so they can share it.
func counter() func(int64) bool {
	last := int64(0)
	return func(n int64) bool { last++; return n == last }
}

// plain returns a step that is the same command for everyone.
func plain(name, key string, count func(int64) bool, args ...string) step {
	boxed := anys(args)
	return step{
		func() redisbatch.Op { return redisbatch.Command(name, key, boxed...) },
		[]command{{head: []string{name}, key: key, tail: args, count: count}},
	}
}

func anys(args []string) (boxed []any) {
	for _, arg := range args {
		boxed = append(boxed, arg)
	}
	return boxed
}

func eachTask(steps func(t task) []step) func([]task) []step {
	return func(tasks []task) (all []step) {
		for _, t := range tasks {
			all = append(all, steps(t)...)
		}
		return all
	}
}

// scriptOf returns a script that does little, after so many lines of comment.
func scriptOf(lines int) string {
	return strings.Repeat("-- A line of the commentary that such scripts come with.\n", lines) + "return redis.call('INCRBY', KEYS[1], ARGV[1])"
}

var (
	longScript  = scriptOf(27) // as long as a typical rate limiter's
	queueScript = scriptOf(4)  // as long as one that adds a job
)

var (
	ttlSeconds = strconv.Itoa(int(ttl.Seconds()))
	ttlMillis  = strconv.Itoa(int(ttl.Milliseconds()))
)

var serviceCells = []serviceCell{
	{cell: cell{name: "1,000 ZINCRBY on one key, 1 ms away", keys: 1, latency: time.Millisecond}, steps: eachTask(func(t task) []step {
		return slices.Repeat([]step{plain("ZINCRBY", t.key+":z", counter(), "1", "player")}, 1000)
	})},
	{cell: cell{name: "3 writes to each of 100 keys, 1 ms away", keys: 100, latency: time.Millisecond}, steps: eachTask(func(t task) []step {
		key, added := t.key+":z", int64(2)
		onlyAtFirst := func(n int64) bool { added /= 2; return n == added }
		return []step{
			plain("ZADD", key, onlyAtFirst, "1", "event"), plain("ZREMRANGEBYRANK", key, is(0), "0", "-101"), plain("EXPIRE", key, is(1), ttlSeconds),
		}
	})},
	{cell: cell{name: "1,000 skewed counters, 1 ms away", keys: 1000, latency: time.Millisecond}, steps: func(tasks []task) (steps []step) {
		counters := eachTask(func(t task) []step {
			s := plain("INCRBY", t.key+":n", counter(), "1")
			s.op = func() redisbatch.Op { return redisbatch.Increment(s.commands[0].key, 1, 0) }
			return []step{s}
		})(tasks)
		zipf := rand.NewZipf(rand.New(rand.NewPCG(1, 0)), 1.1, 1, uint64(len(tasks)-1))
		for range tasks {
			steps = append(steps, counters[zipf.Uint64()])
		}
		return steps
	}},
	{cell: cell{name: "PutIfEqual 1,000", keys: 1000}, needs: []any{"SET", "probe", "", "IFEQ", ""}, steps: eachTask(func(t task) []step {
		value := []byte(t.value)
		return []step{{
			func() redisbatch.Op { return redisbatch.PutIfEqual(t.key, value, value, 0) },
			[]command{{head: []string{"SET"}, key: t.key, tail: []string{t.value, "IFEQ", t.value, "GET"}, text: t.value}},
		}}
	})},
	{cell: cell{name: "Increment 1,000 with a TTL", keys: 1000}, needs: []any{"INCREX", "probe"}, steps: eachTask(func(t task) []step {
		key := t.key + ":n"
		return []step{{
			func() redisbatch.Op { return redisbatch.Increment(key, 1, ttl) },
			[]command{{head: []string{"INCREX"}, key: key, tail: []string{"BYINT", "1", "PX", ttlMillis, "ENX"}, count: counter(), first: true}},
		}}
	})},
	{cell: cell{name: "a 1.6 kB script on 1,000", keys: 1000}, steps: eachTask(func(t task) []step {
		key := t.key + ":n"
		return []step{{
			func() redisbatch.Op { return redisbatch.Script(longScript, key, 1) },
			[]command{{head: []string{"EVALSHA", redis.NewScript(longScript).Hash(), "1"}, key: key, tail: []string{"1"}, count: counter()}},
		}}
	})},
	{cell: cell{name: "a queue's 1,000 scripts on one key", keys: 1}, steps: eachTask(func(t task) []step {
		key := t.key + ":n"
		return slices.Repeat([]step{{
			func() redisbatch.Op { return redisbatch.Script(queueScript, key, 1, t.value) },
			[]command{{head: []string{"EVALSHA", redis.NewScript(queueScript).Hash(), "1"}, key: key, tail: []string{"1", t.value}, count: counter()}},
		}}, 1000)
	})},
	{cell: cell{name: "GetWithTTL 1,000", keys: 1000, action: putWithTTL}, steps: eachTask(func(t task) []step {
		return []step{{
			func() redisbatch.Op { return redisbatch.GetWithTTL(t.key) },
			[]command{{head: []string{"GET"}, key: t.key, text: t.value}, {head: []string{"PTTL"}, key: t.key, count: func(n int64) bool { return n > 0 }}},
		}}
	})},
}

// runServiceCell reports false if the server is too old for the peers' commands.
func (s *session) runServiceCell(c serviceCell) (outcome, bool) {
	at := s.site(c.cell)
	rdb := newGoRedis(at, c.cell)
	defer rdb.Close()
	if c.needs != nil {
		if err := rdb.Do(s.ctx, c.needs...).Err(); err != nil && !errors.Is(err, redis.Nil) {
			fmt.Printf("%s is left out: %v\n", c.name, err)
			return outcome{}, false
		}
	}
	check(rdb.ScriptLoad(s.ctx, longScript).Err())
	check(rdb.ScriptLoad(s.ctx, queueScript).Err())

	steps := c.steps(c.tasks(0))
	var commands []command
	for _, step := range steps {
		commands = append(commands, step.commands...)
	}
	sending := func(name, tuning string, b batch, closeClient func()) contender {
		return contender{name, tuning, func([]task) batch { return b }, closeClient}
	}
	open, closeOpen := newClient(at)
	peer := newRueidis(at, rueidis.ClientOption{})
	contenders := []contender{
		sending(nameOurs, "", stepBatch(open, steps), closeOpen),
		sending(nameNew, "", stepBatch(must(redisbatch.New(rdb, nil)), steps), func() {}),
		sending(nameDoMulti, "", rueidisCommands(peer, commands), peer.Close),
		sending(namePipeline, "", goRedisProcess(commands, func() (processor, func(context.Context) error) {
			pipe := rdb.Pipeline()
			return pipe, func(ctx context.Context) error { _, err := pipe.Exec(ctx); return err }
		}), func() {}),
	}
	for tuning, opts := range map[string]*redis.AutoPipelineOptions{"": nil, "full duplex": {FullDuplex: true}} { // those that keep order
		rdb := newGoRedis(at, c.cell)
		auto := must(rdb.AsyncAutoPipelineWithOptions(opts))
		contenders = append(contenders, sending(nameAuto, tuning, goRedisProcess(commands, func() (processor, func(context.Context) error) {
			return auto, func(context.Context) error { return nil }
		}), func() { check(errors.Join(auto.Close(), rdb.Close())) }))
	}
	o := s.runCell(at, c.cell, contenders)
	o.cell.keys = len(steps) // what the costs are divided by
	return o, true
}

func (c *command) verify(ok bool) error {
	if !ok {
		return fmt.Errorf("wrong answer to %s of %s", c.head[0], c.key)
	}
	return nil
}

// stepBatch builds its ops each time, as the peers build their commands.
func stepBatch(client *redisbatch.Client, steps []step) batch {
	ops := make([]redisbatch.Op, len(steps))
	return func(ctx context.Context) error {
		for i := range steps {
			ops[i] = steps[i].op()
		}
		results, err := client.Do(ctx, ops)
		for i := 0; i < len(steps) && err == nil; i++ {
			result, c := &results[i], &steps[i].commands[0]
			ok := result.Status == redisbatch.OK // which is all that a PutIfEqual says
			switch c.head[0] {
			case "GET":
				ok = ok && string(result.Value) == c.text && result.TTL > 0
			case "SET":
			default:
				ok = ok && c.count(must(result.Reply.Int()))
			}
			err = c.verify(ok)
		}
		return err
	}
}

func rueidisCommands(client rueidis.Client, commands []command) batch {
	cmds := make(rueidis.Commands, len(commands))
	return func(ctx context.Context) (err error) {
		for i := range commands {
			c := &commands[i]
			cmds[i] = client.B().Arbitrary(c.head...).Keys(c.key).Args(c.tail...).Build()
		}
		replies := client.DoMulti(ctx, cmds...)
		for i := 0; i < len(commands) && err == nil; i++ {
			c, reply := &commands[i], must(replies[i].ToMessage())
			if c.first {
				reply = must(reply.ToArray())[0]
			}
			switch {
			case c.count == nil:
				err = c.verify(must(reply.ToString()) == c.text)
			case reply.IsFloat64():
				err = c.verify(c.count(int64(must(reply.ToFloat64()))))
			default:
				err = c.verify(c.count(must(reply.ToInt64())))
			}
		}
		return err
	}
}

// A processor queues a command, as go-redis's pipelines do. An AutoPipeliner's Do would not.
type processor interface {
	Process(ctx context.Context, cmd redis.Cmder) error
}

func goRedisProcess(commands []command, begin func() (processor, func(context.Context) error)) batch {
	args, cmds := make([][]any, len(commands)), make([]*redis.Cmd, len(commands))
	for i, c := range commands {
		args[i] = anys(slices.Concat(c.head, []string{c.key}, c.tail))
	}
	return func(ctx context.Context) error {
		pipe, flush := begin()
		for i := range commands {
			cmds[i] = redis.NewCmd(ctx, args[i]...)
			cmds[i].SetFirstKeyPos(int8(len(commands[i].head)))
			check(pipe.Process(ctx, cmds[i]))
		}
		err := flush(ctx)
		for i := 0; i < len(commands) && err == nil; i++ {
			c, reply := &commands[i], must(cmds[i].Result())
			if c.first {
				reply = reply.([]any)[0]
			}
			switch reply := reply.(type) {
			case float64:
				err = c.verify(c.count(int64(reply)))
			case int64:
				err = c.verify(c.count(reply))
			default:
				err = c.verify(reply == c.text)
			}
		}
		return err
	}
}
