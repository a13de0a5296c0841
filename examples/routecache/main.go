// Command routecache is a delivery dispatcher that needs thousands of travel
// times for each pass, from a slow routing engine. The city and the engine are
// simulated; the cache is real. It runs without hash tags, with them, and then
// with the hot routes in its own memory too.
//
//	cd examples/routecache && go run . [-url redis://host:6379]
//
// Its keys hold "redisbatch:routecache:" and expire after five minutes. The
// in-process cluster is slow, so only a real one gives times worth comparing.
package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"log"
	"os"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/cache"
	"github.com/redisbatch/redisbatch/examples/internal/demo"
)

func main() {
	demo.Run(func(url string) error { return run(os.Stdout, url) })
}

func run(out io.Writer, url string) error {
	tags, err := redisbatch.SpreadTags("redisbatch:routecache:%d", 64)
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "The routing engine is simulated.")
	for _, variant := range []struct {
		title string
		tag   func(string) string
		local *cache.LocalConfig
	}{
		{"Without tags", func(key string) string { return key }, nil},
		{"Under 64 tags", tags.Key, nil},
		{"Under 64 tags, with Local", tags.Key, &cache.LocalConfig{MaxBytes: 16 << 20, Prefix: "{redisbatch:routecache:"}},
	} {
		passes, err := dispatch(url, variant.tag, variant.local)
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "\n%s\npass  routes  hit rate  from memory  engine calls  routes computed  Redis commands  Redis ops     time  mean pickup\n", variant.title)
		for i, p := range passes {
			fmt.Fprintf(out, "%4d  %6d  %7.1f%%  %10.1f%%  %12d  %15d  %14d  %9d  %7v  %11v\n", i+1, p.routes, 100*float64(p.hits)/float64(p.routes),
				100*float64(p.localHits)/float64(p.routes), p.engineCalls, p.computed, p.commands, p.ops, p.took.Round(100*time.Microsecond), p.meanPickup.Round(time.Second))
		}
	}
	return nil
}

// A pass is the cost of finding the nearest courier for every restaurant.
type pass struct {
	routes, hits, localHits, engineCalls, computed, commands, ops uint64
	took, meanPickup                                              time.Duration
}

func dispatch(url string, tag func(string) string, local *cache.LocalConfig) ([]pass, error) {
	var commands, ops atomic.Uint64
	client, err := redisbatch.OpenURL(url, &redisbatch.Options{Hooks: redisbatch.Hooks{
		Exchange: func(_ context.Context, info redisbatch.ExchangeInfo) {
			commands.Add(uint64(info.Commands))
			ops.Add(uint64(info.Items))
		},
	}})
	if err != nil {
		return nil, err
	}
	defer client.Close()
	prefix := "redisbatch:routecache:" + rand.Text()[:6] + ":" // so that every run starts cold
	estimates, err := cache.New(client, cache.Config[route, time.Duration]{
		Key:     func(r route) string { return tag(prefix + r.String()) },
		TTL:     5 * time.Minute,
		Jitter:  time.Minute,
		Codec:   secondsCodec{},
		Load:    simulatedEngine,
		Local:   local,
		OnError: func(_ context.Context, err error) { log.Print(err) },
	})
	if err != nil {
		return nil, err
	}
	defer estimates.Close()

	city, passes := newCity(), make([]pass, 8)
	for i := range passes {
		routes, before, start := city.routes(), estimates.Stats(), time.Now()
		times, err := estimates.GetMany(context.Background(), routes)
		if err != nil {
			return nil, err
		}
		after := estimates.Stats()
		passes[i] = pass{
			routes: uint64(len(routes)), hits: after.Hits - before.Hits, localHits: after.LocalHits - before.LocalHits,
			engineCalls: after.Loads - before.Loads, computed: after.LoadedKeys - before.LoadedKeys,
			commands: commands.Swap(0), ops: ops.Swap(0), took: time.Since(start), meanPickup: city.meanPickup(times),
		}
		if i < len(passes)-3 { // the last passes are of a city at rest, so they show what hits alone cost
			city.moveCouriers()
		}
	}
	return passes, nil
}
