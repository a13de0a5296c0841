package main

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/redisbatch/redisbatch"
)

type action int

const (
	get action = iota
	put
	putWithTTL
	del
	mixed // a cell whose tasks take turns at the first three
	hmget
	hsetWithExpire // in one transaction
)

func (a action) onHashes() bool { return a >= hmget }

// fields are those of every hash. Each holds its task's value.
var fields = [5]string{"clicks", "views", "score", "segment", "updated"}

const ttl = time.Hour

// A task is one item of a batch. Its key holds value before and after, unless
// it is deleted.
type task struct {
	action     action
	key, value string
}

// verify checks the answer to t: whether it was a hit or an acknowledgement,
// and the value if t is a read.
func verify[V string | []byte](t *task, ok bool, value V) error {
	if !ok || t.action == get && string(value) != t.value {
		return fmt.Errorf("wrong answer for %s", t.key)
	}
	return nil
}

// verifyRow checks the answer to an HMGET.
func verifyRow[F any, V string | []byte](t *task, row []F, text func(F) V) error {
	ok := len(row) == len(fields)
	for i := 0; i < len(row) && ok; i++ {
		ok = string(text(row[i])) == t.value
	}
	return verify(t, ok, "")
}

// A cell is one workload.
type cell struct {
	name      string
	action    action
	keys      int
	valueSize int // default 64
	tags      int // 0 for scattered keys
	callers   int // default 1
	primaries int // default 3
	on        deployment
	latency   time.Duration
	local     bool // Rows are read from the process's memory.
	byHand    bool // the peers go to each node's own client, and so follow no redirect
}

// groups reports whether an expert would send one MGET for each slot.
func (c cell) groups() bool { return c.tags > 0 && c.action == get }

// tasks returns the nth batch of c, whose keys no other batch has. A key has 33
// bytes, and its tag if it has one.
func (c cell) tasks(n int) []task {
	random := rand.New(rand.NewPCG(uint64(n), 0))
	name := func(key string) string { return key }
	if c.tags > 0 {
		name = must(redisbatch.SpreadTags("%d", c.tags)).Key
	}
	tasks := make([]task, c.keys)
	for i := range tasks {
		id := fmt.Sprintf("%016x", random.Uint64())
		tasks[i] = task{c.action, name("bench:profile:v1:" + id), strings.Repeat(id, cmp.Or(c.valueSize, 64)/len(id))}
		if c.action == mixed {
			tasks[i].action = action(i % 3)
		}
	}
	return tasks
}

func keysOf(tasks []task) []string {
	keys := make([]string, len(tasks))
	for i := range tasks {
		keys[i] = tasks[i].key
	}
	return keys
}

func itemsOf(tasks []task) []redisbatch.Item {
	items := make([]redisbatch.Item, len(tasks))
	for i, t := range tasks {
		items[i] = redisbatch.Item{Key: t.key, Value: []byte(t.value)}
		if t.action == putWithTTL {
			items[i].TTL = ttl
		}
	}
	return items
}

func store(ctx context.Context, client *redisbatch.Client, tasks []task) {
	if !tasks[0].action.onHashes() {
		must(client.PutMany(ctx, itemsOf(tasks)))
		return
	}
	var ops []redisbatch.Op
	for _, t := range tasks {
		for _, field := range fields {
			ops = append(ops, redisbatch.Command("HSET", t.key, field, t.value))
		}
	}
	must(client.Do(ctx, ops))
}

// A tagGroup is the tasks under one hash tag.
type tagGroup struct {
	keys  []string
	tasks []*task
}

// groupByTag is what a caller who knows that its keys start with a tag does
// before each batch. It needs no hashing, and reuses the memory in groups.
func groupByTag(tasks []task, groups map[string]*tagGroup) {
	for _, group := range groups {
		group.keys, group.tasks = group.keys[:0], group.tasks[:0]
	}
	for i := range tasks {
		key := tasks[i].key
		tag := key[:strings.IndexByte(key, '}')]
		group := groups[tag]
		if group == nil {
			group = new(tagGroup)
			groups[tag] = group
		}
		group.keys, group.tasks = append(group.keys, key), append(group.tasks, &tasks[i])
	}
}
