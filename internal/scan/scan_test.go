package scan

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/topology"
)

func slotsOf(s topology.SlotSet) []int { return slices.Collect(s.All()) }

func TestAViewTellsWholeSlotsFromOpenOnes(t *testing.T) {
	const text = "b 10.0.0.2:7002@17002,two.example master - 0 1 2 connected 10-16383\n" +
		"a 10.0.0.1:7001@17001,one.example,shard-id=x myself,master - 0 0 7 connected 0-2 5 [1->-c] [10-<-b]\n" +
		"c ::3:7003@17003 master - 0 1 0 connected\n"
	members, err := topology.ParseMembers(text, "10.0.0.1:7001")
	require.NoError(t, err)
	v := clusterView(members)
	assert.EqualValues(t, 7, v.epoch)
	assert.Equal(t, []int{0, 2, 5}, slotsOf(v.whole))
	assert.Equal(t, []int{0, 2, 5, 10}, slotsOf(v.arriving))
	assert.Equal(t, []string{"[::3]:7003", ""}, []string{v.targetOf(1), v.targetOf(2)})
	assert.Equal(t, []string{"10.0.0.1:7001", "10.0.0.2:7002", ""}, []string{v.ownerOf(1), v.ownerOf(10), v.ownerOf(3)})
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
