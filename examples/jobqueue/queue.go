package main

import (
	"context"
	"errors"
	"time"

	"github.com/redisbatch/redisbatch"
)

// Every script gets the same three keys, and touches no other: a list of the IDs that
// wait, a sorted set of those that are leased, by when the lease ends, and a hash of
// the payloads. Because they are declared, a server whose slot is half moved refuses
// the script before it starts, and no job is ever split between two nodes.
const (
	addScript = `
if redis.call('HSETNX', KEYS[3], ARGV[1], ARGV[2]) == 0 then return 0 end
redis.call('RPUSH', KEYS[1], ARGV[1])
return 1`

	takeScript = `
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local id = redis.call('ZRANGEBYSCORE', KEYS[2], 0, now, 'LIMIT', 0, 1)[1] or redis.call('LPOP', KEYS[1])
if not id then return {} end
redis.call('ZADD', KEYS[2], now + ARGV[1], id)
return {id, redis.call('HGET', KEYS[3], id)}`

	finishScript = `
redis.call('HDEL', KEYS[3], ARGV[1])
return redis.call('ZREM', KEYS[2], ARGV[1])`
)

const (
	callTimeout = 5 * time.Second
	pause       = 20 * time.Millisecond // before another try, or another look at an empty queue
)

type job struct{ id, payload string }

// A queue gives each job to one worker. It gives it to another only if the lease ends
// before the job is finished, as when the worker has died or a reply was lost.
type queue struct {
	client *redisbatch.Client
	keys   []string
	lease  time.Duration
}

func newQueue(client *redisbatch.Client, name string, lease time.Duration) *queue {
	tag := "{" + name + "}:" // puts the keys in one slot
	return &queue{client, []string{tag + "waiting", tag + "leased", tag + "payloads"}, lease}
}

// add queues jobs in one round trip. It skips one whose ID is in the queue already.
func (q *queue) add(ctx context.Context, jobs []job) error {
	var ops []redisbatch.Op
	for _, j := range jobs {
		ops = append(ops, redisbatch.Eval(addScript, q.keys, j.id, j.payload))
	}
	_, err := q.do(ctx, ops...)
	return err
}

// take leases the next job. ok is false if there is none.
func (q *queue) take(ctx context.Context) (j job, ok bool, err error) {
	replies, err := q.do(ctx, redisbatch.Eval(takeScript, q.keys, q.lease.Milliseconds()))
	if err != nil || len(replies[0].List()) == 0 {
		return job{}, false, err
	}
	fields := replies[0].List()
	return job{string(fields[0].Bytes()), string(fields[1].Bytes())}, true, nil
}

func (q *queue) finish(ctx context.Context, j job) error {
	_, err := q.do(ctx, redisbatch.Eval(finishScript, q.keys, j.id))
	return err
}

// do runs ops, and sends again those that have not run for a reason that passes, such
// as a half-moved slot. One whose status is Unknown may have run, so it is an error.
func (q *queue) do(ctx context.Context, ops ...redisbatch.Op) ([]redisbatch.Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var replies []redisbatch.Reply
	for {
		results, err := q.client.Do(ctx, ops)
		var again []redisbatch.Op
		for i, result := range results {
			switch {
			case result.Err == nil:
				replies = append(replies, result.Reply)
			case result.Status == redisbatch.Failed && redisbatch.Retryable(result.Err):
				again = append(again, ops[i])
			default:
				return nil, err
			}
		}
		if ops = again; len(ops) == 0 {
			return replies, nil
		}
		if !sleep(ctx, pause) {
			return nil, errors.Join(ctx.Err(), err)
		}
	}
}

// work handles jobs until stop ends. It then finishes the one in hand, and returns.
func (q *queue) work(stop context.Context, handle func(job), onError func(error)) {
	ctx := context.WithoutCancel(stop) // Cancelling a write would leave its outcome unknown.
	for stop.Err() == nil {
		j, ok, err := q.take(ctx)
		if ok {
			handle(j)
			err = q.finish(ctx, j)
		}
		if err != nil {
			onError(err)
		}
		if !ok {
			sleep(stop, pause)
		}
	}
}

// sleep reports whether d has passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
