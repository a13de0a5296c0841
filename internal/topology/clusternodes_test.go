package topology

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParseNodes(t *testing.T) {
	const text = `b 10.0.0.2:7000@17000,two.example,shard-id=x master,fail - 0 1 7 disconnected 9
a 10.0.0.1:7000@17000,one.example myself,master - 0 0 3 connected 0-5 8 [5->-b] [9-<-b]
c :0@0 slave,noaddr a 0 0 3 disconnected
d 10.0.0.4:7000@17000 handshake - 0 0 0 disconnected
`
	nodes, err := ParseNodes(text, "10.0.0.1:7000")
	require.NoError(t, err)
	assert.Equal(t, []NodeInfo{
		{
			ID: "a", Addr: "10.0.0.1:7000", Primary: true, Epoch: 3, Slots: []Span{{0, 5}, {8, 8}},
			Migrating: map[int]string{5: "b"}, Importing: map[int]string{9: "b"},
		},
		{ID: "b", Addr: "10.0.0.2:7000", Primary: true, Failed: true, Epoch: 7, Slots: []Span{{9, 9}}},
		{ID: "c", Follows: "a", Epoch: 3},
	}, nodes)

	nodes, err = ParseNodes(text, "one.example:7000")
	require.NoError(t, err)
	assert.Equal(t, "two.example:7000", nodes[1].Addr)

	const mine = "a 10.0.0.1:7000@17000 myself,master - 0 0 "
	for _, bad := range []string{
		"", "OK", mine + "x connected", mine + "1 connected 16384", mine + "1 connected 5-4", mine + "1 connected -1",
		"a :1@1 myself", mine + "1 connected [x->-b]", mine + "1 connected 1--2",
	} {
		_, err := ParseNodes(bad, "10.0.0.1:7000")
		assert.Error(t, err, bad)
	}
}

// Callers index by the slots of a NodeInfo, and take the first for the node itself.
func FuzzParseNodes(f *testing.F) {
	f.Add("a ::1:7000@17000,one myself,master - 0 0 3 connected 0-5 16383 [5->-b] [9-<-b]\nb :0@0 slave,noaddr a 0 0 3 disconnected\n", "one:7000")
	f.Add("b , master - 0 0 1 connected 7\r\na @ myself - 0 0 0 connected +1-+2", "")
	f.Fuzz(func(t *testing.T, text, from string) {
		nodes, err := ParseNodes(text, from)
		if err != nil {
			return
		}
		require.Equal(t, from, nodes[0].Addr)
		for _, n := range nodes {
			spans := n.Slots
			for _, open := range []map[int]string{n.Migrating, n.Importing} {
				for slot := range open {
					spans = append(spans, Span{slot, slot})
				}
			}
			for _, s := range spans {
				require.True(t, 0 <= s.Start && s.Start <= s.End && s.End < NumSlots, s)
			}
		}
	})
}
