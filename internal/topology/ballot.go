package topology

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/errorreply"
)

// margin is the lead in votes with which a layout replaces one of another shape.
const margin = 2

// An Answer is what a node or a Sentinel has said when asked for the layout.
type Answer struct {
	Addr   string
	Layout Layout
	Err    error
}

// A candidate is the layouts of one shape, and who has told them.
type candidate struct {
	Answer // the first of the highest epoch

	shape string
	ours  bool // it is a view of the members' deployment
	known bool // its primaries are all members, at whatever address

	told, byMembers, bySeeds int
}

// A ballot counts answers, from a cluster's nodes and from Sentinels alike:
//
//   - Most of those who answer decide, and a tie decides nothing.
//   - A lone voice can move slots only to members, unless it is a member's own.
//   - Another deployment, or an older epoch, gets no votes. It can only be a successor.
type ballot struct {
	members   *membership
	confirmed bool // two nodes have once agreed on a layout of the members' cluster
	seeds     []string

	candidates []*candidate // the best first
	alive      bool         // a member has answered, if only to say that it is busy
	replaced   int          // members' addresses at which other servers have answered
	failure    error
}

// first reports whether the ballot is for a table's first layout.
func (b *ballot) first() bool { return len(b.members.byAddr) == 0 }

// votes returns how many of the answers for c count.
//
// Nodes that the cluster has forgotten go on telling their old layout, and may agree
// with each other. So without a member's support, outsiders can change the addresses
// of members and nothing else. But if only one node confirmed our layout, it may be
// the forgotten one, and others may outvote it.
func (b *ballot) votes(c *candidate) int {
	counts := c.byMembers > 0 || c.known || b.first() || (b.alive && !b.confirmed)
	if c.Layout.Voters > 0 && !b.first() {
		epoch := c.Layout.Epoch
		counts = c.shape == b.members.shape || (epoch > b.members.epoch && c.known) ||
			(epoch >= b.members.epoch && (c.told > 1 || b.ofMostSeeds(c)))
	}
	if c.ours && counts {
		return c.told
	}
	return 0
}

// count returns the candidate that a is for, or nil.
func (b *ballot) count(a Answer) *candidate {
	b.failure = cmp.Or(a.Err, b.failure)
	stranger, refused := errors.AsType[*strangerError](a.Err)
	if refused {
		a.Layout = stranger.view
	} else if a.Err != nil {
		if reply, ok := errors.AsType[redis.Error](a.Err); ok && errorreply.Transient(reply.Error()) && b.members.lists(a.Addr) {
			b.alive = true
		}
		return nil
	}

	shape := a.Layout.shape()
	c := b.find(func(c *candidate) bool { return c.shape == shape })
	if c == nil {
		c = &candidate{Answer: a, shape: shape, ours: b.members.recognises(a.Layout), known: b.members.knowsPrimaries(a.Layout)}
		b.candidates = append(b.candidates, c)
	} else if a.Layout.Epoch > c.Layout.Epoch {
		c.Answer = a
	}
	if slices.Contains(b.seeds, a.Addr) {
		c.bySeeds++
	}
	if !refused || c.known {
		c.told++
	}
	switch {
	case !b.members.lists(a.Addr):
	case c.ours && !refused:
		c.byMembers++
		b.alive = true
	default:
		b.replaced++
	}
	slices.SortStableFunc(b.candidates, func(x, y *candidate) int {
		return cmp.Or(b.votes(y)-b.votes(x), y.Layout.Served()-x.Layout.Served())
	})
	return c
}

// leader returns the candidate with the most votes and its lead, or nil.
func (b *ballot) leader() (c *candidate, lead int) {
	c = b.find(func(c *candidate) bool { return b.votes(c) > 0 })
	if c == nil {
		return nil, 0
	}
	lead = b.votes(c)
	if len(b.candidates) > 1 {
		lead -= b.votes(b.candidates[1])
	}
	return c, lead
}

// rival returns a candidate that ties with the leader, or nil. A view of a cluster that has
// the leader's primaries at other addresses, or only some of them, is no rival.
func (b *ballot) rival() *candidate {
	leader, _ := b.leader()
	return b.find(func(c *candidate) bool {
		if leader == nil || c == leader || b.votes(c) != b.votes(leader) {
			return false
		}
		return c.Layout.Voters > 0 || slices.ContainsFunc(c.Layout.Ranges, func(r Range) bool {
			return !slices.ContainsFunc(leader.Layout.Ranges, func(l Range) bool { return l.Nodes[0].ID == r.Nodes[0].ID })
		})
	})
}

// winner returns a layout that the table may take without the pending answers, or nil.
// One answer is enough if it keeps the shape, unless the survey is thorough.
func (b *ballot) winner(pending int, thorough bool) *candidate {
	c, lead := b.leader()
	switch {
	case c == nil:
	case b.first():
		if lead > pending {
			return c
		}
	case lead >= margin, !thorough && len(b.candidates) == 1 && c.shape == b.members.shape:
		return c
	}
	return nil
}

// fallback returns the layout to take when nobody is left to ask, or nil. Once a cluster
// has members, that is the best that one of them has told.
func (b *ballot) fallback() *candidate {
	c, _ := b.leader()
	switch {
	case c != nil && !b.first() && c.Layout.Voters == 0:
		return b.find(func(c *candidate) bool { return c.byMembers > 0 })
	case b.rival() != nil:
		return nil
	}
	return c
}

// successor returns the layout that most of the seeds have told, or nil.
func (b *ballot) successor() *candidate { return b.find(b.ofMostSeeds) }

// err says why the ballot has decided nothing.
func (b *ballot) err() error {
	if rival := b.rival(); rival != nil {
		return fmt.Errorf("%w: %s and %s name different primaries, and neither has a majority: list the addresses of one deployment only",
			ErrNoLayout, b.candidates[0].Addr, rival.Addr)
	}
	return cmp.Or(b.failure, ErrNoLayout)
}

func (b *ballot) ofMostSeeds(c *candidate) bool { return 2*c.bySeeds > len(b.seeds) }

func (b *ballot) find(wanted func(*candidate) bool) *candidate {
	if i := slices.IndexFunc(b.candidates, wanted); i >= 0 {
		return b.candidates[i]
	}
	return nil
}
