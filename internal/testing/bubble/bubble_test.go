package bubble

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// With synctest.Test and -race, this ends the process.
func TestManyGoroutinesCanRunTimersThatAreDue(t *testing.T) {
	const goroutines, timers = 8, 20_000
	Test(t, func(t *testing.T) {
		var fired atomic.Int64
		var all sync.WaitGroup
		for range goroutines {
			all.Go(func() {
				for range timers {
					<-time.After(0)
					fired.Add(1)
				}
			})
		}
		all.Wait()
		assert.EqualValues(t, goroutines*timers, fired.Load())
	})
}
