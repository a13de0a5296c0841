package main

import (
	"context"
	"encoding/json"
	"errors"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"
	segmentio "github.com/segmentio/encoding/json"
)

// A fetcher is one way for a peer to read keys. Each caller gets a fetch of its own, which
// sets values[i] to the value of keys[i], without copying it.
type fetcher struct {
	name     string
	newFetch func(keys int) func(ctx context.Context, keys []string, values [][]byte)
	close    func()
}

func fetcherName(name, tuning string) string { return strings.TrimSuffix(name+", "+tuning, ", ") }

func remoteFetchers(at site, c cell) (all []fetcher) {
	for tuning, opts := range rueidisTunings(c) {
		client := newRueidis(at, opts)
		all = append(all, fetcher{fetcherName("rueidis", tuning), func(n int) func(context.Context, []string, [][]byte) {
			cmds := make(rueidis.Commands, n)
			return func(ctx context.Context, keys []string, values [][]byte) {
				if n == 1 {
					values[0] = must(client.Do(ctx, client.B().Get().Key(keys[0]).Build()).AsBytes())
					return
				}
				for i, key := range keys {
					cmds[i] = client.B().Get().Key(key).Build()
				}
				for i, reply := range client.DoMulti(ctx, cmds...) {
					values[i] = must(reply.AsBytes())
				}
			}
		}, client.Close})
	}
	for tuning, opts := range autoPipelineTunings {
		rdb := newGoRedis(at, c)
		auto := must(rdb.AsyncAutoPipelineWithOptions(opts))
		all = append(all, fetcher{fetcherName(nameAuto, tuning), func(n int) func(context.Context, []string, [][]byte) {
			cmds := make([]*redis.StringCmd, n)
			return func(ctx context.Context, keys []string, values [][]byte) {
				for i, key := range keys {
					cmds[i] = auto.Get(ctx, key)
				}
				for i, cmd := range cmds {
					values[i] = must(cmd.Bytes())
				}
			}
		}, func() { check(errors.Join(auto.Close(), rdb.Close())) }})
	}
	return all
}

// localFetchers read from rueidis's client-side cache.
func localFetchers(at site) (all []fetcher) {
	for tuning, opts := range map[string]rueidis.ClientOption{"": {}, "PipelineMultiplex": {PipelineMultiplex: 2}} {
		opts.InitAddress = at.addrs
		client := must(rueidis.NewClient(opts))
		all = append(all, fetcher{fetcherName("rueidis", tuning), func(n int) func(context.Context, []string, [][]byte) {
			cmds := make([]rueidis.CacheableTTL, n)
			return func(ctx context.Context, keys []string, values [][]byte) {
				if n == 1 {
					values[0] = must(client.DoCache(ctx, client.B().Get().Key(keys[0]).Cache(), time.Hour).AsBytes())
					return
				}
				for i, key := range keys {
					cmds[i] = rueidis.CT(client.B().Get().Key(key).Cache(), time.Hour)
				}
				for i, reply := range client.DoMultiCache(ctx, cmds...) {
					values[i] = must(reply.AsBytes())
				}
			}
		}, client.Close})
	}
	return all
}

// A decoder is one way for a peer to turn values into rows.
type decoder struct {
	name      string
	unmarshal func([]byte, any) error
	parallel  bool
}

var decoders = []decoder{
	{"segmentio's JSON", segmentio.Unmarshal, false},
	{"encoding/json", json.Unmarshal, false},
	{"segmentio's, on every core", segmentio.Unmarshal, true},
}

func decodeAll[V any](d decoder, values [][]byte, rows []V) {
	if !d.parallel {
		clear(rows)
		for i := range rows {
			check(d.unmarshal(values[i], &rows[i]))
		}
		return
	}
	decode := func(from, to int) { decodeAll(decoder{unmarshal: d.unmarshal}, values[from:to], rows[from:to]) }
	var others sync.WaitGroup
	cores := runtime.GOMAXPROCS(0)
	for core := 1; core < cores; core++ {
		others.Go(func() { decode(core*len(rows)/cores, (core+1)*len(rows)/cores) })
	}
	decode(0, len(rows)/cores)
	others.Wait()
}
