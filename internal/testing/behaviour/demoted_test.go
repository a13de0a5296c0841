package behaviour

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// A replica refuses such a script only at its first write, so the refusal reads as the script's own.
func TestAClientThatOnlyRunsScriptsLeavesADemotedServer(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		old, next, board := startStandalone(t), startStandalone(t), newSwitchboard()
		f := newSingleFixture(t, way, old.Addr(), nil, rig.Via(board.Dial))
		count := redisbatch.Script("return redis.call('incr', KEYS[1])", "key")
		f.do(count)
		demote(t, old, next)
		board.point(old.Addr(), next.Addr())
		f.DoOne(t.Context(), count) // This one may meet the replica.
		f.do(count)
		assert.EqualValues(t, 1, next.Admin().Exists(t.Context(), "key").Val())
	})
}

func TestAPrimaryThatSaysInAHandshakeThatItIsDemotedIsLeftForAnOlderEpoch(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		s := startSentinelScene(t, 3)
		f := s.open(s.addrs()[0])
		require.Equal(t, "old", whoAnswers(f))
		s.next.setReplica(false)
		s.old.setReplica(true)
		s.ForgetAndReset(s.old.addr)
		for _, sentinel := range s.sentinels {
			sentinel.believes(viewOf(s.next, s.old, 0))
		}
		time.Sleep(3 * time.Second)
		assert.Equal(t, "next", whoAnswers(f))
	})
}

func TestAUserWhoMayAskOnlyForThePrimaryStaysWithThreeSentinelsOfFive(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		s := startSentinelScene(t, 5)
		for _, sentinel := range s.sentinels {
			sentinel.onlyNames = true
		}
		f := s.open()
		require.Equal(t, "old", whoAnswers(f))
		s.failOver(0, 1, 2)
		time.Sleep(time.Second)
		repeat(10*time.Second, func() { require.Equal(t, "next", whoAnswers(f)) })
	})
}

// Sentinels list each other by IP address, so one that stands in for a dead seed may be another seed.
func TestASentinelThatIsASeedByNameAndAStandInByAddressCountsOnce(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		s := startSentinelScene(t, 3)
		s.sentinels[0].view.peers = s.addrs()[1:2] // so that the mistaken one stands in
		names := []string{"localhost:26370", "localhost:26371", "localhost:26372"}
		for i, addr := range s.addrs() {
			s.point(names[i], addr)
		}
		f := s.open(names...)
		require.Equal(t, "old", whoAnswers(f))
		s.sentinels[1].believes(viewOf(s.next, s.old, 1))
		time.Sleep(3 * time.Second)
		s.DropPackets(names[0])
		s.DropPackets(s.addrs()[0])
		repeat(20*time.Second, func() { require.Equal(t, "old", whoAnswers(f)) })
	})
}
