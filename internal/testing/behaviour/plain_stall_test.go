package behaviour

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// The node takes a millisecond over each key. The small calls have time for the stall and for
// one another, but not for the large call as well.
func TestALargeCallWaitsForTheSmallOnesThatAStallHasDelayed(t *testing.T) {
	const stall, budget = 200 * time.Millisecond, 230 * time.Millisecond
	for verb, opsOf := range map[string]func([]string) []redisbatch.Op{
		"reads":  readsOf,
		"writes": func(keys []string) []redisbatch.Op { return writesOf(keys, 1) },
	} {
		t.Run(verb, func(t *testing.T) {
			onOpen(t, func(t *testing.T, f *fixture) {
				small, large := opsOf(f.storeSmall(1)), opsOf(rig.KeysOn(f.cluster, 0, 200, "many:"))
				f.setDistance(time.Millisecond)
				f.net.SetServiceTime(f.addr(0), time.Millisecond)
				first := f.offer(1, 0, time.Minute, large) // The small calls beside it bring a second connection.
				assertNoneFails(t, append(f.offerAt(100, time.Second, time.Minute, small), first()...))
				require.Equal(t, 2, f.net.OpenConns(f.addr(0)))

				f.net.Stall(f.addr(0), stall)
				delayed := f.offer(150, stall/160, budget, small)
				assertNoneFails(t, f.offer(1, 0, time.Minute, large)())
				assertNoneFails(t, delayed())
			})
		})
	}
}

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
		f.do(ops...)
		before := f.net.Dials(f.addr(0))
		time.AfterFunc(7*time.Millisecond, func() { f.net.Stall(f.addr(0), time.Second/2) })
		calls := f.offer(2, 4*time.Millisecond, time.Second, ops)()
		assertNoneFails(t, calls)
		require.Less(t, calls[0].took(), calls[1].took()/10, "only the second call has met the stall")
		assert.Equal(t, before, f.net.Dials(f.addr(0)))
	})
}
