package behaviour

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
)

func TestANodeThatNeverCatchesUpAfterAStallIsTakenForOverloaded(t *testing.T) {
	const capacity = 100
	onOpen(t, func(t *testing.T, f *fixture) {
		ops := readsOf(f.storeSmall(1))
		f.setDistance(time.Millisecond)
		f.net.SetServiceTime(f.addr(0), time.Second/capacity)
		f.do(ops...)
		f.net.Stall(f.addr(0), 300*time.Millisecond)
		calls := f.offerAt(2*capacity, 8*time.Second, time.Second, ops)
		late := failedCalls(calls[len(calls)*3/4:])
		require.NotEmpty(t, late)
		for _, c := range late {
			require.ErrorIs(t, c.err, redisbatch.ErrShed)
		}
	})
}

// A quiet connection that has just answered is less likely to be dead than its node to have stalled.
func TestAShortStallBetweenTwoRepliesCostsNoDial(t *testing.T) {
	onOpen(t, func(t *testing.T, f *fixture) {
		ops := readsOf(f.storeSmall(1))
		f.setDistance(10 * time.Millisecond)
		f.settle(ops)
		before := f.net.Dials(f.addr(0))
		time.AfterFunc(7*time.Millisecond, func() { f.net.Stall(f.addr(0), time.Second/2) })
		calls := f.offer(2, 4*time.Millisecond, time.Second, ops)()
		assertNoneFails(t, calls)
		require.Less(t, calls[0].took(), calls[1].took()/10, "only the second call has met the stall")
		assert.Equal(t, before, f.net.Dials(f.addr(0)))
	})
}
