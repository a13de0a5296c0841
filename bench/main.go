// Command bench measures redisbatch beside its peers on real servers that it
// starts itself, checks every answer, and prints Markdown tables.
//
//	go run . [-run regexp] [-chart file.svg]
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"time"

	"github.com/redis/go-redis/v9/logging"

	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
)

// A session is one run of the benchmark.
type session struct {
	ctx      context.Context // can be cancelled, as a service's can
	rounds   int
	slice    time.Duration
	selected *regexp.Regexp
	only     *regexp.Regexp
	chart    string
	clusters map[int]*realcluster.Cluster // by number of primaries
	stops    []func()                     // of the servers that only the present cell uses
}

func main() {
	log.SetFlags(0)
	logging.Disable() // go-redis logs each Sentinel that it picks.
	s := &session{selected: regexp.MustCompile(""), only: regexp.MustCompile(""), clusters: map[int]*realcluster.Cluster{}}
	flag.IntVar(&s.rounds, "rounds", 61, "interleaved rounds of each cell")
	flag.DurationVar(&s.slice, "slice", 25*time.Millisecond, "how long a contender runs in one round")
	flag.TextVar(s.selected, "run", s.selected, "`regexp` of the cells, or of the parts tags, growth, fairness, hooks, cache, coldstart, local, tracking, scan and faults, to run")
	flag.TextVar(s.only, "only", s.only, "`regexp` of the peers to run")
	flag.StringVar(&s.chart, "chart", "", "write a chart of the cells to this SVG `file`")
	profile := flag.String("cpuprofile", "", "write a CPU profile to this `file`")
	flag.Parse()
	if s.rounds < 1 || flag.NArg() > 0 {
		log.Fatal("bench: -rounds must be positive, and there are no arguments")
	}
	if *profile != "" {
		check(pprof.StartCPUProfile(must(os.Create(*profile))))
		defer pprof.StopCPUProfile()
	}

	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	s.ctx = ctx
	defer func() {
		s.stopServers()
		for _, cluster := range s.clusters {
			cluster.Close()
		}
	}()

	server := must(s.cluster(3).Admin(0).InfoMap(ctx, "server").Result())["Server"]
	fmt.Printf("%s %s/%s, %d CPUs, server %s%s, %d rounds of %v\n", runtime.Version(), runtime.GOOS, runtime.GOARCH,
		runtime.NumCPU(), server["redis_version"], server["valkey_version"], s.rounds, s.slice)
	s.compareWithPeers()
	s.measureRows()
	for _, part := range []struct {
		name string
		run  func()
	}{
		{"tags", s.measureTags}, {"growth", s.measureGrowth}, {"fairness", s.measureFairness}, {"hooks", s.measureHooks},
		{"cache", s.measureCache}, {"local", s.measureLocal}, {"tracking", s.measureTracking}, {"scan", s.measureScan},
		{"coldstart", s.measureColdStart},
	} {
		if s.selected.MatchString(part.name) {
			part.run()
		}
	}
	s.measureFaults()
}

// cluster returns an empty cluster.
func (s *session) cluster(primaries int) *realcluster.Cluster {
	if s.clusters[primaries] == nil {
		s.clusters[primaries] = must(realcluster.Start(realcluster.Config{Primaries: primaries}))
	}
	check(s.clusters[primaries].Reset())
	return s.clusters[primaries]
}

// check ends the run at the first error or wrong answer, since no figure would
// mean anything after it. It panics so that the servers are closed.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}
