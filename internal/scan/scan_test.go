package scan

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/topology"
)

func slotsOf(s topology.SlotSet) []int { return slices.Collect(s.All) }

func TestAViewTellsWholeSlotsFromOpenOnes(t *testing.T) {
	const text = "b 10.0.0.2:7002@17002,myself.example master - 0 1 2 connected 10-16383\n" +
		"a 10.0.0.1:7001@17001,one.example,shard-id=x myself,master - 0 0 7 connected 0-2 5 [1->-c] [10-<-b]\n" +
		"c ::3:7003@17003 master - 0 1 0 connected\n"
	v, err := parseView([]byte(text), "10.0.0.1:7001")
	require.NoError(t, err)
	assert.EqualValues(t, 7, v.self.Epoch)
	assert.Equal(t, []int{0, 2, 5}, slotsOf(v.whole))
	assert.Equal(t, []int{0, 2, 5, 10}, slotsOf(v.arriving))
	assert.Equal(t, []string{"[::3]:7003", ""}, []string{v.targetOf(1), v.targetOf(2)})
	assert.Equal(t, []string{"10.0.0.1:7001", "10.0.0.2:7002", ""}, []string{v.ownerOf(1), v.ownerOf(10), v.ownerOf(3)})
}

func TestPagesGrowWithTheViewUnlessTheCallerHasChosen(t *testing.T) {
	ofNodes := func(n int) *view { return &view{text: make([]byte, 128*n)} }
	count := func(chosen int, last *view) string {
		return (&walk{Config: Config{Count: chosen}}).scanCommand("0", last)[3]
	}
	assert.Equal(t, []string{"1000", "1000", "4000", "10"}, []string{count(0, nil), count(0, ofNodes(64)), count(0, ofNodes(500)), count(10, ofNodes(500))})
}

func TestPatternsMatchBytesAsServersDo(t *testing.T) {
	for _, c := range []struct {
		pattern, key string
		want         bool
	}{
		{"*", "", true}, {"a*", "a/b", true}, {"a*b*c", "abxbc", true}, {"a*b", "abx", false}, {"?", "é", false}, {"??", "é", true},
		{"[c-a]", "b", true}, {"[^a]", "a", false}, {"[a", "a", true}, {"[]", "]", false}, {`\*`, "x", false}, {`a\`, `a\`, true},
	} {
		assert.Equal(t, c.want, matches(c.pattern, c.key), "%q on %q", c.pattern, c.key)
	}
}
