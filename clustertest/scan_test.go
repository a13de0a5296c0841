package clustertest_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// scan returns the keys of a whole scan, and how many pages it took.
func (w *wire) scan(options string) (keys []string, pages int) {
	for cursor := "0"; pages == 0 || cursor != "0"; pages++ {
		fields := strings.Fields(strings.NewReplacer("[", "", "]", "").Replace(w.do("SCAN " + cursor + options)))
		cursor, keys = fields[0], append(keys, fields[1:]...)
	}
	return keys, pages
}

func TestScanPagesThroughTheKeysOfOneNode(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		w := dial(t, c, source)
		var texts, hashes []string
		for i := range 100 {
			texts, hashes = append(texts, fmt.Sprint("{b}text", i)), append(hashes, fmt.Sprint("{b}hash", i))
			w.expect("SET "+texts[i]+" v", "+OK")
			w.expect("HSET "+hashes[i]+" f v", ":1")
		}
		dial(t, c, 2).expect("SET {a}text v", "+OK")

		keys, pages := w.scan("")
		assert.ElementsMatch(t, append(texts, hashes...), keys)
		assert.Greater(t, pages, 5)
		keys, pages = w.scan(" MATCH *text* COUNT 1000")
		assert.ElementsMatch(t, texts, keys)
		assert.Equal(t, 1, pages)
		keys, _ = w.scan(" TYPE hash COUNT 7")
		assert.ElementsMatch(t, hashes, keys)
		w.expect("SCAN x", "-ERR invalid cursor")
		w.expect("SCAN 0 COUNT 0", "-ERR syntax error")
	})
}

func TestANodeShowsItsOpenSlotsAndTheirKeys(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		from, to := dial(t, c, source), dial(t, c, target)
		from.expect("MSET {b}stays v {b}goes v", "+OK")
		require.NoError(t, c.BeginMigration(slotB, target))
		require.NoError(t, c.MigrateKeys("{b}goes"))

		assert.Contains(t, from.do("CLUSTER NODES"), fmt.Sprintf(" [3300->-%s]\n", to.do("CLUSTER MYID")))
		assert.Contains(t, to.do("CLUSTER NODES"), fmt.Sprintf(" [3300-<-%s]\n", from.do("CLUSTER MYID")))
		assert.NotContains(t, dial(t, c, 2).do("CLUSTER NODES"), "[")
		from.expect("CLUSTER GETKEYSINSLOT 3300 5", "[{b}stays]")
		to.expect("MULTI", "+OK")
		to.expect("CLUSTER GETKEYSINSLOT 3300 5", "+QUEUED")
		to.expect("SCAN 0 COUNT 100", "+QUEUED")
		to.expect("EXEC", "[[{b}goes] [0 [{b}goes]]]")
	})
}

func TestTheEpochRisesWhenASlotComesBack(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		w := dial(t, c, source)
		epoch := func() string {
			_, line, _ := strings.Cut(w.do("CLUSTER NODES"), "myself,master")
			return strings.Fields(line)[3]
		}
		for range 2 {
			before := epoch()
			require.NoError(t, c.MoveSlot(slotB, target))
			require.NoError(t, c.MoveSlot(slotB, source))
			assert.NotEqual(t, before, epoch())
		}
	})
}
