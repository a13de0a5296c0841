package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/cache"
)

// measureCache compares package cache, with a loader that takes no time, with the bare
// calls that do the same work: a GetMany for hits, and for misses a GetMany, a
// PutIfAbsent and a Put.
func (s *session) measureCache() {
	c := cell{keys: 1000}
	at, hot := s.site(c), c.tasks(0)
	client, closeClient := newClient(at)
	defer closeClient()
	store(s.ctx, client, hot)
	bare := ours(at, c)
	defer bare.close()

	var cold [][]task
	for n := range 5 {
		cold = append(cold, c.tasks(1+n))
	}
	onColdKeys := func(name string, read func([]task) batch) *entrant {
		e := &entrant{name: name, reset: func() { must(client.DeleteMany(s.ctx, keysOf(slices.Concat(cold...)))) }}
		for _, tasks := range cold {
			e.once = append(e.once, read(tasks))
		}
		return e
	}
	var caches []io.Closer
	defer func() {
		for _, typed := range caches {
			check(typed.Close())
		}
	}()
	hits := []*entrant{{name: "GetMany, no cache", callers: []batch{bare.prepare(hot)}}}
	misses := []*entrant{onColdKeys("GetMany, PutIfAbsent and Put, no cache", func(tasks []task) batch { return bareMisses(client, tasks) })}
	for _, mode := range []string{"leases", "NoLeases"} {
		read := func(tasks []task, hits int) batch {
			typed, read := throughCache(client, mode == "NoLeases", tasks, hits)
			caches = append(caches, typed)
			return read
		}
		hits = append(hits, &entrant{name: "hits, " + mode, callers: []batch{read(hot, len(hot))}})
		misses = append(misses, onColdKeys("misses, "+mode, func(tasks []task) batch { return read(tasks, 0) }))
	}
	var structs []*entrant
	for i, codec := range []cache.Codec[profile]{cache.JSON[profile]{}, nil} {
		typed, read := profileHits(s.ctx, client, codec, c.keys)
		caches = append(caches, typed)
		structs = append(structs, &entrant{name: []string{"cache.JSON, unchecked", "the default codec"}[i], callers: []batch{read}})
	}

	for i, entrants := range [][]*entrant{hits, misses, structs} {
		s.race(entrants)
		title := "Cache: 1,000 " + []string{"hits", "misses", "hits of a struct"}[i]
		printTable(title, []string{"Call", "µs", "Time over the first row", "Allocations per key"}, entrants, timeRow(entrants[0], c.keys))
	}
}

// bareMisses makes the three round trips of a miss with a lease, with no check that
// the lease is still there.
func bareMisses(client *redisbatch.Client, tasks []task) batch {
	keys, lease := keysOf(tasks), make([]byte, 21)
	leases, fills := make([]redisbatch.Op, len(tasks)), make([]redisbatch.Op, len(tasks))
	for i, t := range tasks {
		leases[i], fills[i] = redisbatch.PutIfAbsent(t.key, lease, ttl), redisbatch.Put(t.key, []byte(t.value), ttl)
	}
	return func(ctx context.Context) error {
		found, getErr := client.GetMany(ctx, keys)
		leased, leaseErr := client.Do(ctx, leases)
		_, fillErr := client.Do(ctx, fills)
		for i := range keys {
			if found[i].Status != redisbatch.NotFound || leased[i].Status != redisbatch.OK {
				return fmt.Errorf("a cold key was %v, and its lease %v", found[i].Status, leased[i].Status)
			}
		}
		return errors.Join(getErr, leaseErr, fillErr)
	}
}

// A profile is a row such as services cache.
type profile struct {
	ID      int       `json:"id"`
	Name    string    `json:"name"`
	Email   string    `json:"email"`
	Roles   []string  `json:"roles"`
	Created time.Time `json:"created"`
}

// profileHits stores n profiles, and returns their cache and a read of them.
func profileHits(ctx context.Context, client *redisbatch.Client, codec cache.Codec[profile], n int) (io.Closer, batch) {
	typed := must(cache.New(client, cache.Config[int, profile]{Key: func(id int) string { return "profile:" + strconv.Itoa(id) }, TTL: ttl, Codec: codec}))
	ids, rows := make([]int, n), map[int]profile{}
	for id := range ids {
		ids[id], rows[id] = id, profile{id, "Ada Lovelace", "ada@example.com", []string{"author", "admin"}, time.Unix(1e9, 0).UTC()}
	}
	check(typed.PutMany(ctx, rows))
	return typed, func(ctx context.Context) error {
		values, err := typed.GetMany(ctx, ids)
		for _, id := range ids {
			if got := values[id]; got.ID != id || got.Email == "" {
				return fmt.Errorf("profile %d came back as %+v: %w", id, got, err)
			}
		}
		return err
	}
}

func timeRow(base *entrant, keys int) func(*entrant) []string {
	return func(e *entrant) []string {
		return []string{
			e.name, fmt.Sprintf("%.0f", e.median().wall), fmt.Sprintf("%.2f", e.timeOver(base)),
			fmt.Sprintf("%.2f", e.median().allocs/float64(keys)),
		}
	}
}

// throughCache reads tasks, keyed by their index as a service would by an id,
// and checks how many of them hit.
func throughCache(client *redisbatch.Client, noLeases bool, tasks []task, hits int) (io.Closer, batch) {
	typed := must(cache.New(client, cache.Config[int, []byte]{
		Key: func(id int) string { return tasks[id].key }, TTL: ttl, Codec: cache.Bytes{}, NoLeases: noLeases,
		Load: func(_ context.Context, ids []int) (map[int][]byte, error) {
			rows := make(map[int][]byte, len(ids))
			for _, id := range ids {
				rows[id] = []byte(tasks[id].value)
			}
			return rows, nil
		},
	}))
	ids := make([]int, len(tasks))
	for id := range ids {
		ids[id] = id
	}
	return typed, func(ctx context.Context) error {
		before := typed.Stats().Hits
		values, err := typed.GetMany(ctx, ids)
		if stats := typed.Stats(); stats.Hits-before != uint64(hits) || stats.RedisErrors+stats.RejectedFills > 0 {
			return fmt.Errorf("the cache did not take the path being measured: %+v", stats)
		}
		for id := 0; id < len(ids) && err == nil; id++ {
			value, ok := values[id]
			err = verify(&tasks[id], ok, value)
		}
		return err
	}
}
