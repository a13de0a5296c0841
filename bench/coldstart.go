package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"
	"github.com/redis/rueidis/rueidisaside"
	"golang.org/x/sync/singleflight"

	"github.com/redisbatch/redisbatch/cache"
)

// The database takes 1,000 queries a second, and twice as many calls come.
const (
	databaseConns = 10
	queryTime     = 10 * time.Millisecond
	rowTime       = 20 * time.Microsecond // for each key after the first
	coldInterval  = 500 * time.Microsecond
	coldDeadline  = 250 * time.Millisecond

	// boundedQueue is how many queries may wait for a connection, for a peer that sheds load.
	boundedQueue = 100
)

var errShed = errors.New("too many queries are waiting")

// A database is a pool of connections that serves its waiters in order. A query that has
// begun holds its connection to the end.
type database struct {
	conns      chan struct{}
	maxWaiting int64 // 0 for no limit
	waiting    atomic.Int64
	queries    atomic.Int64
}

func coldRow(id int) string { return "row " + strconv.Itoa(id) }

func coldKey(id int) string { return "bench:cold:" + strconv.Itoa(id) }

func (db *database) query(ctx context.Context, ids []int) (map[int]string, error) {
	if waiting := db.waiting.Add(1); db.maxWaiting > 0 && waiting > db.maxWaiting {
		db.waiting.Add(-1)
		return nil, errShed
	}
	select {
	case db.conns <- struct{}{}:
		db.waiting.Add(-1)
	case <-ctx.Done():
		db.waiting.Add(-1)
		return nil, ctx.Err()
	}
	db.queries.Add(1)
	time.Sleep(queryTime + time.Duration(len(ids)-1)*rowTime)
	<-db.conns
	rows := make(map[int]string, len(ids))
	for _, id := range ids {
		rows[id] = coldRow(id)
	}
	return rows, ctx.Err()
}

// A coldGet reads one row through a cache.
type coldGet func(ctx context.Context, id int) (string, error)

type coldEntrant struct {
	name       string
	maxWaiting int64
	open       func(site, *database) (get coldGet, closeAll func())
}

// measureColdStart asks an empty cache for one new key in each call.
func (s *session) measureColdStart() {
	duration := min(time.Duration(s.rounds)*2*s.slice, 3*time.Second)
	printTable(fmt.Sprintf("Cold start: 2,000 calls a second for %v, on a database that takes 1,000 queries a second", duration),
		[]string{"Cache", "Calls served", "Queries", "p99 of those served, ms"},
		[]coldEntrant{
			{"redisbatch, MergeLoads", 0, coldCache(true)},
			{"redisbatch", 0, coldCache(false)},
			{"go-redis and singleflight", 0, coldSingleflight},
			{"go-redis and singleflight, bounded queue", boundedQueue, coldSingleflight},
			{"rueidisaside", 0, coldAside},
			{"rueidisaside, bounded queue", boundedQueue, coldAside},
		},
		func(e coldEntrant) []string { return s.coldStart(e, int(duration/coldInterval)) })
}

func (s *session) coldStart(e coldEntrant, calls int) []string {
	db := &database{conns: make(chan struct{}, databaseConns), maxWaiting: e.maxWaiting}
	get, closeAll := e.open(s.site(cell{}), db)
	defer closeAll()
	for id := range 30 { // This opens connections to every node.
		must(get(s.ctx, -1-id))
	}
	db.queries.Store(0)

	var (
		mu      sync.Mutex
		served  []float64
		callers sync.WaitGroup
	)
	start := time.Now()
	for id := range calls {
		due := start.Add(time.Duration(id) * coldInterval)
		time.Sleep(time.Until(due))
		callers.Go(func() {
			ctx, cancel := context.WithDeadline(s.ctx, due.Add(coldDeadline))
			defer cancel()
			row, err := get(ctx, id)
			if took := time.Since(due); err == nil && took <= coldDeadline {
				check(verifyTyped(id, row == coldRow(id)))
				mu.Lock()
				defer mu.Unlock()
				served = append(served, took.Seconds()*1000)
			}
		})
	}
	callers.Wait()
	p99 := "none"
	if len(served) > 0 {
		p99 = fmt.Sprintf("%.0f", quantile(served, 0.99))
	}
	return []string{e.name, fmt.Sprintf("%d of %d", len(served), calls), strconv.FormatInt(db.queries.Load(), 10), p99}
}

func coldCache(merge bool) func(site, *database) (coldGet, func()) {
	return func(at site, db *database) (coldGet, func()) {
		client, closeClient := newClient(at)
		rows := must(cache.New(client, cache.Config[int, string]{
			Key: coldKey, TTL: ttl, Codec: cache.String{}, Load: db.query, MergeLoads: merge, MaxConcurrentLoads: databaseConns,
		}))
		get := func(ctx context.Context, id int) (string, error) {
			row, _, err := rows.Get(ctx, id)
			return row, err
		}
		return get, func() {
			check(rows.Close())
			closeClient()
		}
	}
}

func coldSingleflight(at site, db *database) (coldGet, func()) {
	rdb := redis.NewUniversalClient(at.options())
	var flights singleflight.Group
	get := func(ctx context.Context, id int) (string, error) {
		key := coldKey(id)
		if row, err := rdb.Get(ctx, key).Result(); !errors.Is(err, redis.Nil) {
			return row, err
		}
		loaded, err, _ := flights.Do(key, func() (any, error) {
			rows, err := db.query(ctx, []int{id})
			if err == nil {
				_ = rdb.Set(ctx, key, rows[id], ttl).Err() // The caller has its row either way.
			}
			return rows[id], err
		})
		row, _ := loaded.(string)
		return row, err
	}
	return get, func() { check(rdb.Close()) }
}

func coldAside(at site, db *database) (coldGet, func()) {
	// Without UseLuaLock it needs Redis 7.
	admin := redis.NewClient(&redis.Options{Addr: at.addrs[0]})
	version := must(admin.InfoMap(context.Background(), "server").Result())["Server"]["redis_version"]
	check(admin.Close())
	aside := must(rueidisaside.NewClient(rueidisaside.ClientOption{
		ClientOption: rueidis.ClientOption{InitAddress: at.addrs}, UseLuaLock: version[0] == '6',
	}))
	get := func(ctx context.Context, id int) (string, error) {
		return aside.Get(ctx, ttl, coldKey(id), func(ctx context.Context, _ string) (string, error) {
			rows, err := db.query(ctx, []int{id})
			return rows[id], err
		})
	}
	return get, aside.Close
}
