package track

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/topology"
)

func TestASlotHasATermOnlyWhileAllWhoTakeItsWritesAreTracked(t *testing.T) {
	contacts := map[string]*contact{"a": newContact(), "b": newContact()}
	a, b := contacts["a"], contacts["b"]
	// line is a node's in CLUSTER NODES, with its epoch and slots.
	line := func(id, flags, rest string) string {
		return id + " " + id + ":1@2 " + flags + "master - 0 0 " + rest + "\n"
	}
	own := func(id, rest string) string { return line(id, "myself,", rest) }
	for name, tt := range map[string]struct {
		fromA, fromB string
		want         term
	}{
		"one claim":                  {own("a", "1 connected 0"), own("b", "2 connected 1"), term{owner: a}},
		"no claim":                   {own("a", "1 connected 2"), own("b", "2 connected 1"), term{}},
		"a higher epoch":             {own("a", "1 connected 0"), own("b", "2 connected 0"), term{owner: b}},
		"a tie":                      {own("a", "1 connected 0"), own("b", "1 connected 0"), term{}},
		"a migration":                {own("a", "1 connected 0 [0->-b]"), own("b", "2 connected"), term{a, b}},
		"an untracked target":        {own("a", "1 connected 0 [0->-c]"), own("b", "2 connected"), term{}},
		"an untracked claim":         {own("a", "1 connected 0"), own("b", "2 connected") + line("c", "", "3 connected 0"), term{}},
		"its own word beats another": {own("a", "1 connected 0") + line("b", "", "3 connected 0"), own("b", "2 connected"), term{owner: a}},
	} {
		feeds := map[string]*feed{}
		for id, text := range map[string]string{"a": tt.fromA, "b": tt.fromB} {
			view, err := topology.ParseNodes(text, id+":1")
			require.NoError(t, err)
			feeds[id] = &feed{contact: contacts[id], view: view}
		}
		assert.True(t, tt.want == mergeViews(feeds).termOf()(0), name)
	}
}
