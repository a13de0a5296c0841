package cache

import (
	"runtime"
	"sync/atomic"

	"github.com/redisbatch/redisbatch/internal/callback"
)

// rangesPerCore lets a core that starts late, or is interrupted, take less of the work.
const rangesPerCore = 16

// inParallel calls work for ranges that make up [0, n), on at most so many cores, one of
// which is the caller's. If work panics or exits on another, inParallel panics with that.
// work takes its receiver as an argument, so that one core allocates nothing.
func inParallel[T any](n, cores int, on T, work func(on T, from, to int)) {
	if min(cores, n) <= 1 {
		work(on, 0, n)
		return
	}
	helpers := min(cores, n, runtime.GOMAXPROCS(0)) - 1
	size := n/(helpers+1)/rangesPerCore + 1
	var taken atomic.Int64
	drain := func() error {
		for {
			to := int(taken.Add(int64(size)))
			if to-size >= n {
				return nil
			}
			work(on, to-size, min(to, n))
		}
	}
	crashes := make(chan error, helpers)
	for range helpers {
		go callback.Run(drain, func(err error) { crashes <- err })
	}
	_ = drain()
	for range helpers {
		if err := <-crashes; err != nil {
			panic(err)
		}
	}
}
