package behaviour

import (
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func tagged(set *redisbatch.TagSet, keys []string) []string {
	names := make([]string, len(keys))
	for i, key := range keys {
		names[i] = set.Key(key)
	}
	return names
}

// Tagged names are stored data. If this test fails, users lose their keys: fix
// the code, not the test.
func TestTaggedNamesAreGolden(t *testing.T) {
	spread, err := redisbatch.SpreadTags("app:%d:v1", 12)
	require.NoError(t, err)
	assert.Equal(t, strings.Fields("app:10:v1 app:2:v1 app:6:v1 app:17:v1 app:5:v1 app:1:v1 app:4:v1 app:16:v1 app:0:v1 app:3:v1 app:23:v1 app:7:v1"), spread.Tags())
	assert.Equal(t, []string{"{app:10:v1}", "{app:16:v1}user:1", "{app:5:v1}user:2", "{app:7:v1}{cart}a", "{app:7:v1}b{cart}", "{app:10:v1}\xff\x00"},
		tagged(spread, []string{"", "user:1", "user:2", "{cart}a", "b{cart}", "\xff\x00"}))

	mined, err := redisbatch.MineTags("routing:v1:%d", 4, [][]redisbatch.SlotRange{{{Start: 0, End: 3276}}, {{Start: 3277, End: 6553}}, {{Start: 6554, End: 9830}}, {{Start: 9831, End: 13107}}, {{Start: 13108, End: 16383}}})
	require.NoError(t, err)
	assert.Equal(t, "0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 23 27",
		strings.ReplaceAll(strings.Join(mined.Tags(), " "), "routing:v1:", ""), "28 tried, 20 kept, 8 skipped")

	restored, err := redisbatch.NewTagSet(mined.Tags())
	require.NoError(t, err)
	assert.Equal(t, "{routing:v1:13}user:1", restored.Key("user:1"))
}

func TestSpreadTagsPutsOneTagInEachPart(t *testing.T) {
	for _, n := range []int{1, 7, 256, redisbatch.NumSlots} {
		set, err := redisbatch.SpreadTags("%d", n)
		require.NoError(t, err)
		require.Len(t, set.Tags(), n)
		for i, tag := range set.Tags() {
			require.Equal(t, i, redisbatch.Slot(tag)*n/redisbatch.NumSlots)
		}
	}
}

func TestMineTagsHandlesSeveralRangesAndNone(t *testing.T) {
	set, err := redisbatch.MineTags("t%d", 3, [][]redisbatch.SlotRange{{{Start: 0, End: 9}, {Start: 16000, End: 16383}}, nil, {{Start: 10, End: 10}}})
	require.NoError(t, err)
	var outer, single int
	for _, tag := range set.Tags() {
		if slot := redisbatch.Slot(tag); slot == 10 {
			single++
		} else if slot < 10 || slot >= 16000 {
			outer++
		}
	}
	assert.Equal(t, [3]int{3, 3, 6}, [3]int{outer, single, len(set.Tags())})
}

func TestATagSetIsImmutable(t *testing.T) {
	tags := []string{"a"}
	set, err := redisbatch.NewTagSet(tags)
	require.NoError(t, err)
	tags[0], set.Tags()[0] = "b", "c"
	assert.Equal(t, "{a}key", set.Key("key"))
}

func TestBadTagInputIsNamed(t *testing.T) {
	t.Parallel()
	all := [][]redisbatch.SlotRange{{{Start: 0, End: redisbatch.NumSlots - 1}}}
	errorOf := func(_ *redisbatch.TagSet, err error) error { return err }
	for _, template := range []string{"", "tag", "%d%d", "%s", "%05d", "%%%d", "{%d", "%d}", strings.Repeat("x", 255) + "%d"} {
		assert.ErrorContains(t, errorOf(redisbatch.SpreadTags(template, 1)), "template")
		assert.ErrorContains(t, errorOf(redisbatch.MineTags(template, 1, all)), "template")
	}
	for _, count := range []int{0, -1, redisbatch.NumSlots + 1, math.MaxInt} {
		assert.ErrorContains(t, errorOf(redisbatch.SpreadTags("%d", count)), "n is")
		assert.ErrorContains(t, errorOf(redisbatch.MineTags("%d", count, all)), "perPrimary is")
	}
	for want, err := range map[string]error{
		"range -1-5":          errorOf(redisbatch.MineTags("%d", 1, [][]redisbatch.SlotRange{{{Start: -1, End: 5}}})),
		"range 5-4":           errorOf(redisbatch.MineTags("%d", 1, [][]redisbatch.SlotRange{{{Start: 5, End: 4}}})),
		"range 0-16384":       errorOf(redisbatch.MineTags("%d", 1, [][]redisbatch.SlotRange{{{Start: 0, End: redisbatch.NumSlots}}})),
		"overlaps":            errorOf(redisbatch.MineTags("%d", 1, [][]redisbatch.SlotRange{{{Start: 0, End: 5}}, {{Start: 5, End: 9}}})),
		"no primary":          errorOf(redisbatch.MineTags("%d", 1, [][]redisbatch.SlotRange{nil})),
		"times the primaries": errorOf(redisbatch.MineTags("%d", redisbatch.NumSlots, [][]redisbatch.SlotRange{{{Start: 0, End: 5}}, {{Start: 6, End: 9}}})),
		"primary 0 fewer":     errorOf(redisbatch.MineTags("%d", redisbatch.NumSlots, [][]redisbatch.SlotRange{{{Start: 7, End: 7}}})),
		"number of tags":      errorOf(redisbatch.NewTagSet(nil)),
		`tag 1 ("")`:          errorOf(redisbatch.NewTagSet([]string{"a", ""})),
		`tag 0 ("{a}")`:       errorOf(redisbatch.NewTagSet([]string{"{a}"})),
		"given twice":         errorOf(redisbatch.NewTagSet([]string{"a", "a"})),
	} {
		assert.ErrorContains(t, err, want)
	}
}

func TestOneMinedTagPerPrimaryMakesOneMGETPerNode(t *testing.T) {
	eachStill(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		f := newFixture(t, way, cluster, nil)
		f.store("warm")
		// The tag that would be found first changes hands, unseen by the Client.
		require.NoError(t, f.cluster.MoveSlot(redisbatch.Slot("app:0"), (f.cluster.NodeOf("app:0")+1)%3))
		set, err := f.MineTags(t.Context(), "app:%d", 1)
		require.NoError(t, err)
		keys := tagged(set, keysOf("key:", 1000))
		f.store(keys...)

		f.cluster.ResetCounts()
		f.requireHits(keys...)
		for node := range 3 {
			assert.Equal(t, [2]int{1, 0}, [2]int{f.cluster.CommandCount(node, "mget"), f.cluster.CommandCount(node, "get")})
		}
	})
}

func TestSpreadTagsSurviveAResize(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		t.Parallel()
		cluster := rig.Real(t, realcluster.Config{})
		names := func() []string {
			set, err := redisbatch.SpreadTags("app:%d", 64)
			require.NoError(t, err)
			return tagged(set, keysOf("key:", 2000))
		}
		first := newFixture(t, way, cluster, nil)
		first.store(names()...)

		added, err := cluster.AddPrimary()
		require.NoError(t, err)
		for _, start := range []int{0, 5461, 10923} {
			require.NoError(t, cluster.MoveSlots(start, start+1364, added))
		}
		assert.InDelta(t, 500, cluster.Admin(added).DBSize(t.Context()).Val(), 150)

		newFixture(t, way, cluster, nil).requireHits(names()...)
		first.requireHits(names()...)
	})
}
