package main

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redisbatch/redisbatch/cache"
)

// A rowCell is hits on typed rows, through the cache with its default codec. The peers
// do the same job: they name each id's key, and return a map of rows that the caller owns.
type rowCell struct {
	cell
	race func(*session, cell) rowOutcome
}

var rowCells = []rowCell{
	{cell{name: "rows: 1,000", keys: 1000}, customers.race},
	{cell{name: "rows: 20 by 32 callers", keys: 20, callers: 32}, customers.race},
	{cell{name: "rows: 1 by 256 callers", keys: 1, callers: 256}, customers.race},
	{cell{name: "rows: 1 by 1 caller", keys: 1}, customers.race},
	{cell{name: "rows, Local: 1,000", keys: 1000, local: true}, customers.race},
	{cell{name: "rows, Local: 1 by 64 callers", keys: 1, callers: 64, local: true}, customers.race},
	{cell{name: "shapes: 1,000 small and flat", keys: 1000}, prices.race},
	{cell{name: "shapes: 100 long lists", keys: 100}, orders.race},
	{cell{name: "shapes: 1,000 without a schema", keys: 1000}, documents.race},
	{cell{name: "shapes, Local: 1,000 small and flat", keys: 1000, local: true}, prices.race},
	{cell{name: "shapes, Local: 100 long lists", keys: 100, local: true}, orders.race},
	{cell{name: "shapes, Local: 1,000 without a schema", keys: 1000, local: true}, documents.race},
}

type rowOutcome struct {
	cell     cell
	rowBytes int
	ours     *entrant
	peers    []*entrant // Their tuning is their decoder's name.
}

func (s *session) measureRows() {
	var outcomes []rowOutcome
	for _, c := range rowCells {
		if s.selected.MatchString(c.name) {
			outcomes = append(outcomes, c.race(s, c.cell))
		}
	}
	header := []string{"Workload", "Bytes a row", "Ours, µs", "Allocations a row"}
	for _, d := range decoders {
		header = append(header, "With "+d.name)
	}
	if len(outcomes) > 0 {
		printTable("Typed rows: the fastest peer's time divided by the cache's", header, outcomes, rowOutcome.format)
	}
}

func (o rowOutcome) format() []string {
	ours := o.ours.median()
	row := []string{o.cell.name, strconv.Itoa(o.rowBytes), fmt.Sprintf("%.2f", ours.wall), fmt.Sprintf("%.1f", ours.allocs/float64(o.cell.keys))}
	for _, d := range decoders {
		text := ""
		if with := slices.DeleteFunc(slices.Clone(o.peers), func(e *entrant) bool { return e.tuning != d.name }); len(with) > 0 {
			best := slices.MinFunc(with, func(a, b *entrant) int { return cmp.Compare(a.timeOver(o.ours), b.timeOver(o.ours)) })
			text = fmt.Sprintf("%.2f (%s)", best.timeOver(o.ours), best.name)
		}
		row = append(row, text)
	}
	return row
}

func rowKey(id int) string { return "bench:row:v1:" + strconv.Itoa(id) }

// A rowReader is one caller's way to read one row, and to read several.
type rowReader[V any] struct {
	one  func(ctx context.Context, id int) V
	many func(ctx context.Context, ids []int) map[int]V
}

func (shape rowShape[V]) race(s *session, c cell) rowOutcome {
	at := s.site(c)
	client, closeClient := newClient(at)
	defer closeClient()
	cfg := cache.Config[int, V]{Key: rowKey, TTL: ttl}
	var fetchers []fetcher
	if c.local {
		cfg.Local = &cache.LocalConfig{MaxBytes: 64 << 20, MaxAge: time.Hour}
		fetchers = localFetchers(at)
	} else {
		fetchers = remoteFetchers(at, c)
	}
	typed := must(cache.New(client, cfg))
	defer typed.Close()
	rows := map[int]V{}
	for id := range c.keys * max(c.callers, 1) {
		rows[id] = shape.make(id)
	}
	check(typed.PutMany(s.ctx, rows))

	o := rowOutcome{cell: c, rowBytes: len(must(client.GetMany(s.ctx, []string{rowKey(len(rows) - 1)}))[0].Value)}
	o.ours = shape.entrant(s.ctx, c, func() rowReader[V] { return cacheReader(typed) })
	for _, f := range fetchers {
		defer f.close()
		for _, d := range decoders {
			if s.only.MatchString(f.name) && (!d.parallel || c.keys >= 100) {
				e := shape.entrant(s.ctx, c, func() rowReader[V] { return peerReader[V](f, d, c.keys) })
				e.name, e.tuning = strings.TrimPrefix(f.name, "go-redis "), d.name
				o.peers = append(o.peers, e)
			}
		}
	}
	remote := func() uint64 { return typed.Stats().Hits - typed.Stats().LocalHits }
	for deadline, before := time.Now().Add(10*time.Second), uint64(0); c.local && remote() != before; {
		if before = remote(); time.Now().After(deadline) {
			panic("the rows are not kept locally")
		}
		for _, read := range o.ours.callers {
			check(read(s.ctx))
		}
	}
	s.race(append([]*entrant{o.ours}, o.peers...))
	return o
}

// entrant gives each caller ids of its own. It compares whole rows once, and leaves the
// quick check for the race.
func (shape rowShape[V]) entrant(ctx context.Context, c cell, newReader func() rowReader[V]) *entrant {
	e := new(entrant)
	for caller := range max(c.callers, 1) {
		reader, ids := newReader(), make([]int, c.keys)
		for i := range ids {
			ids[i] = caller*c.keys + i
		}
		check(reader.batch(ids, func(id int, row V) bool { return reflect.DeepEqual(shape.make(id), row) })(ctx))
		e.callers = append(e.callers, reader.batch(ids, shape.is))
	}
	return e
}

func (r rowReader[V]) batch(ids []int, is func(id int, row V) bool) batch {
	return func(ctx context.Context) error {
		if len(ids) == 1 {
			return verifyTyped(ids[0], is(ids[0], r.one(ctx, ids[0])))
		}
		rows := r.many(ctx, ids)
		for _, id := range ids {
			if !is(id, rows[id]) {
				return verifyTyped(id, false)
			}
		}
		return nil
	}
}

func verifyTyped(id int, ok bool) error {
	if !ok {
		return fmt.Errorf("wrong row for %d", id)
	}
	return nil
}

func cacheReader[V any](typed *cache.Cache[int, V]) rowReader[V] {
	return rowReader[V]{
		func(ctx context.Context, id int) V {
			row, _, err := typed.Get(ctx, id)
			return must(row, err)
		},
		func(ctx context.Context, ids []int) map[int]V { return must(typed.GetMany(ctx, ids)) },
	}
}

// peerReader reuses all the memory that it does not hand to its caller.
func peerReader[V any](f fetcher, d decoder, n int) rowReader[V] {
	fetch, keys, values, rows := f.newFetch(n), make([]string, n), make([][]byte, n), make([]V, n)
	read := func(ctx context.Context, ids ...int) {
		for i, id := range ids {
			keys[i] = rowKey(id)
		}
		fetch(ctx, keys, values)
		decodeAll(d, values, rows)
	}
	return rowReader[V]{
		func(ctx context.Context, id int) V {
			read(ctx, id)
			return rows[0]
		},
		func(ctx context.Context, ids []int) map[int]V {
			read(ctx, ids...)
			byID := make(map[int]V, n)
			for i, id := range ids {
				byID[id] = rows[i]
			}
			return byID
		},
	}
}
