// Package rig runs one test on both the in-process cluster and real servers.
//
// It reads these environment variables:
//
//	REDISBATCH_SERVER    the server binary; default redis-server on PATH
//	REDISBATCH_PROTOCOL  2 or 3; default go-redis's
//	REDISBATCH_WAY       the one constructor to test; default all
//	REDISBATCH_SEED      the seed of randomised tests; default random
//	REDISBATCH_REAL_ONLY if set, tests in virtual time skip, since no server bears on them
//	CI                   if "true", a missing server fails tests instead of skipping them
//
// A package that uses real servers must call [Main] from its TestMain.
package rig

import (
	"context"
	"flag"
	"fmt"
	"net"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/bubble"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
)

// primaries is the size of the clusters that Each provides.
const primaries = 3

// Cluster is what *clustertest.Cluster and *realcluster.Cluster have in common.
// They differ in that a real node loses its keys when it is stopped, gives
// counts of -1 while stopped or frozen, and fast-forwards by sleeping. To slow
// down a node of either kind, use package faultnet.
type Cluster interface {
	Addrs() []string
	Dial(ctx context.Context, network, addr string) (net.Conn, error)
	NodeOf(key string) int
	AddPrimary() (int, error)
	MoveSlot(slot, to int) error
	BeginMigration(slot, to int) error
	MigrateKeys(keys ...string) error
	Stop(node int) error
	Restart(node int) error
	Freeze(node int) error
	Resume(node int) error
	FastForward(d time.Duration)
	CommandCount(node int, name string) int
	ErrorCount(node int, code string) int
	ResetCounts()
}

// Each runs f as the subtests "fake" and "real". Each gets, to itself, three
// empty primaries with the default slots and counts of zero.
func Each(t *testing.T, f func(t *testing.T, c Cluster)) {
	t.Helper()
	t.Run("fake", func(t *testing.T) { f(t, clustertest.Run(t, primaries)) })
	t.Run("real", func(t *testing.T) { f(t, SharedReal(t)) })
}

// Real starts a cluster for t alone, and closes it when t ends.
func Real(t testing.TB, cfg realcluster.Config) *realcluster.Cluster {
	t.Helper()
	c := startReal(t, cfg)
	t.Cleanup(c.Close)
	return c
}

func startReal(t testing.TB, cfg realcluster.Config) *realcluster.Cluster {
	t.Helper()
	RequireServer(t)
	c, err := realcluster.Start(cfg)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

// RequireServer skips t if there is no server binary. It fails t instead under
// CI, or if REDISBATCH_SERVER names a binary that is not there.
func RequireServer(t testing.TB) {
	t.Helper()
	serverUsers.Store(topLevel(t), true)
	if _, err := realcluster.Binary(); err != nil {
		if os.Getenv("CI") == "true" || os.Getenv("REDISBATCH_SERVER") != "" {
			t.Fatal(err)
		}
		t.Skip(err)
	}
}

// serverUsers has the names of the top-level tests that have asked for a server.
var serverUsers sync.Map

func topLevel(t testing.TB) string {
	name, _, _ := strings.Cut(t.Name(), "/")
	return name
}

// Main is a whole TestMain. It silences go-redis's log, runs the tests, closes
// the shared clusters, fails if a goroutine is left, and exits.
func Main(m *testing.M) {
	logging.Disable()
	// Most tests have a heap of a few megabytes, and would spend a third of their time collecting it.
	debug.SetGCPercent(800)
	debug.SetMemoryLimit(1 << 30)
	// The parallel tests mostly wait for servers, so the default of one for each CPU is
	// too few. The command line can still override this.
	parallel := "20"
	if bubble.UnderRaceDetector() {
		parallel = "8"
	}
	if err := flag.Set("test.parallel", parallel); err != nil {
		panic(err)
	}
	code := m.Run()
	shared.close()
	if code == 0 && !Eventually(func() bool { return goleak.Find() == nil }) {
		fmt.Fprintln(os.Stderr, goleak.Find())
		code = 1
	}
	os.Exit(code)
}

// LiveHeap returns the bytes that are in use, once garbage and pools have been emptied.
func LiveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // The second empties the pools.
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}
