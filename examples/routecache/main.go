// Command routecache is a delivery dispatcher that needs thousands of travel
// times for each pass, from a slow routing engine. The city and the engine are
// simulated; the cache is real. It runs once with hash tags and once without.
//
//	cd examples/routecache && go run . [-addrs host:port,...]
//
// Its keys hold "redisbatch:routecache:" and expire after five minutes. The
// in-process cluster is slow, so only a real one gives times worth comparing.
package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/cache"
	"github.com/redisbatch/redisbatch/examples/internal/demo"
)

func main() {
	demo.Main(func(rdb *redis.ClusterClient) error { return run(os.Stdout, rdb) })
}

func run(out io.Writer, rdb *redis.ClusterClient) error {
	tags, err := redisbatch.SpreadTags("redisbatch:routecache:%d", 64)
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "The routing engine is simulated.")
	for _, variant := range []struct {
		title string
		tag   func(string) string
	}{{"Without tags", func(key string) string { return key }}, {"Under 64 tags", tags.Key}} {
		passes, err := dispatch(rdb, variant.tag)
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "\n%s\npass  routes  hit rate  engine calls  routes computed  Redis commands     time  mean pickup\n", variant.title)
		for i, p := range passes {
			fmt.Fprintf(out, "%4d  %6d  %7.1f%%  %12d  %15d  %14d  %7v  %11v\n", i+1, p.routes, 100*float64(p.hits)/float64(p.routes),
				p.engineCalls, p.computed, p.commands, p.took.Round(time.Millisecond), p.meanPickup.Round(time.Second))
		}
	}
	return nil
}

// A pass is the cost of finding the nearest courier for every restaurant.
type pass struct {
	routes, hits, engineCalls, computed, commands uint64
	took, meanPickup                              time.Duration
}

func dispatch(rdb *redis.ClusterClient, tag func(string) string) ([]pass, error) {
	var commands atomic.Uint64
	client, err := redisbatch.New(rdb, &redisbatch.Options{Hooks: redisbatch.Hooks{
		Exchange: func(_ context.Context, info redisbatch.ExchangeInfo) { commands.Add(uint64(info.Commands)) },
	}})
	if err != nil {
		return nil, err
	}
	prefix := "redisbatch:routecache:" + rand.Text()[:6] + ":" // so that every run starts cold
	estimates, err := cache.New(client, cache.Config[route, time.Duration]{
		Key:    func(r route) string { return tag(prefix + r.String()) },
		TTL:    5 * time.Minute,
		Jitter: time.Minute,
		Codec:  secondsCodec{},
		Load:   simulatedEngine,
	})
	if err != nil {
		return nil, err
	}

	city, passes := newCity(), make([]pass, 6)
	for i := range passes {
		routes, before, start := city.routes(), estimates.Stats(), time.Now()
		times, err := estimates.GetMany(context.Background(), routes)
		if err != nil {
			return nil, err
		}
		after := estimates.Stats()
		passes[i] = pass{
			routes: uint64(len(routes)), hits: after.Hits - before.Hits,
			engineCalls: after.Loads - before.Loads, computed: after.LoadedKeys - before.LoadedKeys,
			commands: commands.Swap(0), took: time.Since(start), meanPickup: city.meanPickup(times),
		}
		city.moveCouriers()
	}
	return passes, nil
}
