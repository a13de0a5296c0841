package topology

import (
	"cmp"
	"errors"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/errorreply"
)

// margin is the lead in votes with which a layout replaces one of another shape.
const margin = 2

// An answer is what a node has said when asked for the layout.
type answer struct {
	addr   string
	layout Layout
	err    error
}

// A candidate is the layouts of one shape, and who has told them.
type candidate struct {
	layout Layout // the first
	shape  string
	ours   bool // it is a view of the roster's cluster
	known  bool // its primaries are all on the roster, at whatever address

	told, byMembers, bySeeds int
}

// A ballot counts the answers of one poll. A member is a node on the roster.
type ballot struct {
	roster    *roster
	confirmed bool // two nodes have once agreed on a layout of the roster's cluster
	seeds     []string

	candidates []*candidate // the best first
	alive      bool         // a member has answered, if only to say that it is busy
	replaced   int          // members' addresses at which other servers have answered
	failure    error
}

// votes returns how many of the answers for c count.
//
// Nodes that the cluster has forgotten go on telling their old layout, and may agree
// with each other. So without a member's support, outsiders can change the addresses
// of known nodes and nothing else. The exception is a roster that rests on the word
// of one node, which may be the forgotten one: they can outvote that.
func (b *ballot) votes(c *candidate) int {
	if c.ours && (c.byMembers > 0 || c.known || len(b.roster.byAddr) == 0 || b.alive && !b.confirmed) {
		return c.told
	}
	return 0
}

// count returns the candidate that a is for, or nil.
func (b *ballot) count(a answer) *candidate {
	view, refused := refusedView(a.err)
	if a.err != nil {
		b.failure = a.err
	}
	if refused {
		a.layout = view
	} else if a.err != nil {
		reply, answered := errors.AsType[redis.Error](a.err)
		b.alive = b.alive || answered && errorreply.Transient(reply.Error()) && b.roster.lists(a.addr)
		return nil
	}

	shape := a.layout.shape()
	i := slices.IndexFunc(b.candidates, func(c *candidate) bool { return c.shape == shape })
	if i < 0 {
		i = len(b.candidates)
		b.candidates = append(b.candidates, &candidate{
			layout: a.layout, shape: shape, ours: b.roster.recognises(a.layout), known: b.roster.knowsPrimaries(a.layout),
		})
	}
	c := b.candidates[i]
	if slices.Contains(b.seeds, a.addr) {
		c.bySeeds++
	}
	if !refused || c.known {
		c.told++
	}
	switch {
	case !b.roster.lists(a.addr):
	case c.ours && !refused:
		c.byMembers++
		b.alive = true
	default:
		b.replaced++
	}
	slices.SortStableFunc(b.candidates, func(x, y *candidate) int {
		return cmp.Or(b.votes(y)-b.votes(x), y.layout.served()-x.layout.served())
	})
	return c
}

// leader returns the candidate with the most votes and its lead, or nil.
func (b *ballot) leader() (c *candidate, lead int) {
	if len(b.candidates) == 0 || b.votes(b.candidates[0]) == 0 {
		return nil, 0
	}
	c, lead = b.candidates[0], b.votes(b.candidates[0])
	if len(b.candidates) > 1 {
		lead -= b.votes(b.candidates[1])
	}
	return c, lead
}

// first returns the layout that a table should start with, or nil if the pending
// answers could still bring a better one.
func (b *ballot) first(pending int) *candidate {
	c, lead := b.leader()
	if c != nil && pending > 0 && (lead < pending || lead < margin && c.layout.served() < NumSlots) {
		return nil
	}
	return c
}

// winner returns a layout that may replace the table's without more answers, or nil.
// One answer is enough if it keeps the shape, unless the poll is thorough.
func (b *ballot) winner(thorough bool) *candidate {
	c, lead := b.leader()
	if c != nil && (lead >= margin || !thorough && len(b.candidates) == 1 && c.shape == b.roster.shape) {
		return c
	}
	return nil
}

// fallback returns the best layout that a member has told, or nil. It is taken
// when nobody is left to ask.
func (b *ballot) fallback() *candidate {
	return b.find(func(c *candidate) bool { return c.byMembers > 0 })
}

// successor returns the layout that more than half of the seeds have told, or nil.
func (b *ballot) successor() *candidate {
	return b.find(func(c *candidate) bool { return 2*c.bySeeds > len(b.seeds) })
}

func (b *ballot) find(wanted func(*candidate) bool) *candidate {
	if i := slices.IndexFunc(b.candidates, wanted); i >= 0 {
		return b.candidates[i]
	}
	return nil
}
