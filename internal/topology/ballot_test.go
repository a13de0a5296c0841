package topology

import (
	"context"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/testing/bubble"
)

// clusterOf divides the slots among primaries such as "a b c@x". A node is at the address of its ID, unless one follows an @.
func clusterOf(primaries string) (layout Layout) {
	nodes := strings.Fields(primaries)
	for i, node := range nodes {
		id, addr, moved := strings.Cut(node, "@")
		if !moved {
			addr = id
		}
		layout.Ranges = append(layout.Ranges, Range{i * NumSlots / len(nodes), (i+1)*NumSlots/len(nodes) - 1, []Endpoint{{ID: id, Addr: addr}}})
	}
	return layout
}

// watched is what one of three Sentinels says of servers such as "primary replica".
func watched(servers string, epoch uint64) Layout {
	layout := Layout{Single: true, Epoch: epoch, Voters: 3}
	for _, addr := range strings.Fields(servers) {
		layout.Standbys = append(layout.Standbys, Endpoint{ID: addr, Addr: addr})
	}
	layout.Ranges = allOn(layout.Standbys[0]).Ranges
	return layout
}

func TestTheVoteOfAClustersNodes(t *testing.T) {
	const undecided = ""
	for name, c := range map[string]struct {
		members     string // "" for the first layout
		unconfirmed bool
		answers     string // who says what, in order
		pending     int
		early, last string // what is taken at once, and when nobody is left to ask
	}{
		"first: the only seed":              {answers: "s: a b", early: "a b", last: "a b"},
		"first: one of two":                 {answers: "s: a b", pending: 1, last: "a b"},
		"first: two of three":               {answers: "s: a b; t: a b", pending: 1, early: "a b", last: "a b"},
		"first: the majority comes last":    {answers: "s: x y; t: a b; u: a b", early: "a b", last: "a b"},
		"first: two clusters tie":           {answers: "s: a b; t: x y"},
		"first: a forgotten node ties":      {answers: "s: a b; t: a old"},
		"first: other addresses are no tie": {answers: "s: a b; t: a@1 b@2", last: "a b"},
		"first: nobody":                     {answers: "s: down; t: down"},

		"one member keeps the shape":          {members: "a b c", answers: "a: a b c", early: "a b c", last: "a b c"},
		"one member changes it":               {members: "a b c", answers: "a: a b d", last: "a b d"},
		"two members change it":               {members: "a b c", answers: "a: a b d; b: a b d", early: "a b d", last: "a b d"},
		"two members outvote one":             {members: "a b c", answers: "c: a b c; a: a b d; b: a b d", last: "a b d"},
		"an outsider supports a member":       {members: "a b c", answers: "a: a b d; d: a b d", early: "a b d", last: "a b d"},
		"forgotten nodes agree":               {members: "a b c", answers: "x: x y c; y: x y c"},
		"forgotten nodes outnumber a member":  {members: "a b c", answers: "x: x y c; y: x y c; a: a b c", last: "a b c"},
		"outsiders move members' addresses":   {members: "a b", answers: "s: a@1 b@2; t: a@1 b@2", early: "a@1 b@2"},
		"another cluster":                     {members: "a b", answers: "s: x y; t: x y; u: x y"},
		"a lone node's layout is outvoted":    {members: "a b", unconfirmed: true, answers: "a: a b; x: x b; y: x b; z: x b", early: "x b", last: "a b"},
		"but not while its cluster is silent": {members: "a b", unconfirmed: true, answers: "a: down; x: x b; y: x b; z: x b"},
		"a busy member is not silent":         {members: "a b", unconfirmed: true, answers: "a: busy; x: x b; y: x b", early: "x b"},
	} {
		t.Run(name, func(t *testing.T) {
			b := &ballot{members: new(membership).next(clusterOf(c.members), nil), confirmed: !c.unconfirmed, seeds: []string{"s", "t", "u"}}
			for answer := range strings.SplitSeq(c.answers, "; ") {
				from, said, _ := strings.Cut(answer, ": ")
				b.count(Answer{from, clusterOf(said), map[string]error{"down": io.EOF, "busy": errorreply.New("BUSY Redis is busy")}[said]})
			}
			shapeOf := func(c *candidate) string {
				if c == nil {
					return undecided
				}
				return c.shape
			}
			assert.Equal(t, clusterOf(c.early).shape(), shapeOf(b.winner(c.pending, false)), "at once")
			assert.Equal(t, clusterOf(c.last).shape(), shapeOf(b.fallback()), "at last")
		})
	}
}

func TestTheVoteOfSentinels(t *testing.T) {
	before, after, stranger := watched("a b", 1), watched("b a", 2), watched("x y", 9)
	for name, c := range map[string]struct {
		current Layout
		answers []Layout // of five seeds
		want    string   // "" if nothing is decided
	}{
		"first: most decide":                   {answers: []Layout{stranger, before, before}, want: "a"},
		"first: a tie":                         {answers: []Layout{stranger, before}},
		"first: a tie in one epoch":            {answers: []Layout{watched("b a", 1), before}},
		"first: the late count for the newest": {answers: []Layout{before, stranger, after}, want: "b"},

		"a lone voice for a known server":    {before, []Layout{after}, "b"},
		"the same, before the others hear":   {before, []Layout{before, before, after}, "b"},
		"a lone voice in the same epoch":     {before, []Layout{watched("b a", 1)}, ""},
		"a lone voice for an unknown server": {before, []Layout{watched("c a", 2)}, ""},
		"two voices for an unknown server":   {before, []Layout{watched("c a", 2), watched("c a", 2)}, "c"},
		"a stranger beside our own":          {before, []Layout{stranger, stranger, before}, "a"},
		"strangers alone":                    {before, []Layout{stranger, stranger}, ""},
		"an older epoch alone":               {after, []Layout{before, before}, ""},
		"an older epoch beside ours":         {after, []Layout{watched("a", 1), watched("a", 1), after}, "b"},
		"our primary in an older epoch":      {after, []Layout{watched("b a", 0)}, "b"},
	} {
		t.Run(name, func(t *testing.T) {
			table := New(source(nil), Config{})
			if c.current.Single {
				table.Apply(c.current)
			}
			seeds := strings.Fields("s t u v w")
			var answers []Answer
			for i, layout := range c.answers {
				answers = append(answers, Answer{Addr: seeds[i], Layout: layout})
			}
			layout, err := table.Decide(t.Context(), seeds, answers, 0)
			if c.want == "" {
				assert.ErrorIs(t, err, ErrNoLayout)
			} else if assert.NoError(t, err) {
				assert.Equal(t, c.want, layout.Ranges[0].Nodes[0].Addr)
			}
		})
	}
}

func TestWhoIsAdmitted(t *testing.T) {
	// In each case the table has had the layouts "a b c" and then "a b d".
	for name, c := range map[string]struct {
		addr, id, view string
		admitted       bool
	}{
		"a member":                               {"a", "a", "a b d", true},
		"a member with an old view":              {"a", "a", "a b c", true},
		"a member that hides its ID":             {"a", "", "a b d", true},
		"a member at another's address":          {"a", "b", "a@b b@a d", true},
		"a new node, at a new address":           {"e", "e", "a b d e", true},
		"a node without slots":                   {"e", "e", "a b d", true},
		"another cluster at a member's address":  {"a", "x", "x@a y", false},
		"another cluster at a new address":       {"x", "x", "x y", false},
		"a forgotten node at a member's address": {"a", "old", "old b d", false},
		"the same, hiding its ID":                {"a", "", "old@a b d", false},
		"a forgotten node at a vacated address":  {"c", "c", "a b c", false},
		"a node of no cluster":                   {"a", "x", "", false},
	} {
		t.Run(name, func(t *testing.T) {
			table := New(source(nil), Config{})
			table.Apply(clusterOf("a b c"))
			table.Apply(clusterOf("a b d"))
			_, err := table.Admit(c.addr, Introduction{ID: c.id, View: new(clusterOf(c.view))})
			assert.Equal(t, c.admitted, err == nil, err)
		})
	}
}

func TestWhichRoleIsAdmitted(t *testing.T) {
	// P and R are connections to a primary and a replica, in turn. + admits one, and - refuses it.
	for _, c := range []struct{ addr, roles, want string }{
		{"primary", "PPP", "+++"},
		{"primary", "PRRRRRP", "+-----+"},
		{"primary", "RRRRR", "---++"},
		{"primary", "RRRRPR", "---++-"},
		{"replica", "RPR", "+++"},
	} {
		table := New(source(nil), Config{Replicas: true})
		table.Apply(allOn(Endpoint{Addr: "primary"}, Endpoint{Addr: "replica"}))
		var got string
		for _, letter := range c.roles {
			_, err := table.Admit(c.addr, Introduction{Role: map[rune]Role{'P': Primary, 'R': Replica}[letter]})
			got += map[error]string{nil: "+", ErrReplica: "-"}[err]
		}
		assert.Equal(t, c.want, got, c)
	}
}

// A layout lacks the range of a primary whose host is "?", or that has no client in go-redis.
func TestTheOwnerOfSlotsThatALayoutLeavesOutStaysAMember(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		whole := clusterOf("a b")
		table := New(source(func(context.Context, *Table) (Layout, error) { return whole, nil }), Config{})
		require.NoError(t, table.Await(t.Context(), time.Now()))
		table.Apply(Layout{Ranges: whole.Ranges[:1]})
		assert.Equal(t, "b", table.Owner(NumSlots-1).Addr)
		_, err := table.Admit("b", Introduction{ID: "b", View: &whole})
		assert.NoError(t, err)
	})
}
