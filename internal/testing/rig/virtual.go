package rig

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redisbatch/redisbatch/clustertest"
)

// Virtual runs f for each of [Ways] in a [Bubble], on three primaries on an
// in-memory network. [Way.On] makes a Client for them.
func Virtual(t *testing.T, f func(t *testing.T, way Way, c *clustertest.Cluster)) {
	t.Helper()
	EachWay(t, func(t *testing.T, way Way) {
		Bubble(t, func(t *testing.T) { f(t, way, new(clustertest.Network).Run(t, primaries)) })
	})
}

// Bubble runs f in virtual time, where t.Run and t.Parallel are not allowed. It is
// synctest.Test, except that it outwaits the goroutines that sleep on after a
// go-redis client is closed, and that a leak or a deadlock fails only t.
func Bubble(t *testing.T, f func(t *testing.T)) {
	t.Helper()
	defer func() {
		if problem := recover(); problem != nil {
			stacks := make([]byte, 64<<10)
			t.Fatalf("%v\n\n%s", problem, stacks[:runtime.Stack(stacks, true)])
		}
	}()
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(time.Minute) })
		f(t)
	})
}
