package cache

import (
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/redisbatch/redisbatch/internal/callback"
)

// inParallel calls work for ranges that make up [0, n), on at most so many cores.
// The calling goroutine takes part, so it does not wait for a helper to get a core.
// If work panics or exits on a helper, inParallel panics with that error.
func inParallel(n, cores int, work func(from, to int)) {
	if cores = min(cores, n); cores > 1 {
		cores = min(cores, runtime.GOMAXPROCS(0))
	}
	if cores <= 1 {
		work(0, n)
		return
	}
	const rangesPerCore = 16
	size := max(n/cores/rangesPerCore, 1)
	var taken atomic.Int64
	var crash atomic.Pointer[error]
	var ranges sync.WaitGroup
	ranges.Add((n + size - 1) / size)
	drain := func() {
		for {
			from := int(taken.Add(int64(size))) - size
			if from >= n {
				return
			}
			callback.Run(func() error {
				work(from, min(from+size, n))
				return nil
			}, func(err error) {
				if err != nil {
					crash.Store(new(err))
				}
				ranges.Done()
			})
		}
	}
	for range cores - 1 {
		go drain()
	}
	drain()
	ranges.Wait()
	if err := crash.Load(); err != nil {
		panic(*err)
	}
}
