package topology

import (
	"context"
	"slices"
	"time"
)

// thoroughEvery says which of the surveys in a row that find a node suspect must get
// a second opinion. The node that has been answering may itself be the stale one.
const thoroughEvery = 4

// A history is what one ballot leaves for the next. One goroutine at a time uses it.
type history struct {
	troubled  int       // surveys in a row that began with a suspect node in use
	lostSince time.Time // the start of the ballots in a row in which no member was alive
	endedAt   time.Time
	confirmed bool // see ballot
}

// AskAround returns the layout that the table should have, from the answers that
// ask gets from members and seeds. Only [Source.Layout] may call it.
func (t *Table) AskAround(ctx context.Context, seeds []string, ask AskFunc) (Layout, error) {
	for _, addr := range seeds {
		t.Node(addr)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	s := &survey{table: t, ask: ask, ballot: t.newBallot(seeds), queue: t.allNodes(), answers: make(chan Answer), asked: map[*Node]bool{}}
	h := &t.history
	h.troubled++
	if !slices.ContainsFunc(s.queue, func(n *Node) bool { return n.listed.Load() && n.Suspect() }) {
		h.troubled = 0
	}
	chosen := s.run(ctx, h.troubled > 0 && h.troubled%thoroughEvery == 0)
	if chosen == nil && ctx.Err() != nil {
		s.ballot.failure = context.Cause(ctx)
	}
	return t.conclude(s.ballot, chosen, s.ballot.replaced == len(s.ballot.members.byAddr))
}

// Decide returns the layout that the table should have, from the latest answer of each
// Sentinel. pending is how many answers could still change the first layout.
func (t *Table) Decide(ctx context.Context, seeds []string, answers []Answer, pending int) (Layout, error) {
	b := t.newBallot(seeds)
	for _, a := range answers {
		// A Sentinel hears of a failover late. So it counts for the newest primary that it knows as a server.
		own := a.Layout
		for _, other := range answers {
			if other.Layout.Epoch > a.Layout.Epoch && own.Lists(other.Layout.Ranges[0].Nodes[0].ID) {
				a.Layout = other.Layout
			}
		}
		b.count(a)
	}
	chosen := b.fallback()
	if pending > 0 {
		chosen = b.winner(pending, true)
	}

	// Sentinels are no members, so the primary itself is asked whether it has gone. Silence may be
	// a split brain, so to go back takes most of all the Sentinels, for longer than they take to agree.
	var role Role
	if successor := b.successor(); chosen == nil && successor != nil && !b.first() {
		var err error
		role, err = t.owners.get(0).CheckRole(ctx, refreshTimeout)
		b.alive = err == nil
		if successor.ours {
			b.alive = role != Replica && 2*successor.bySeeds <= successor.Layout.Voters
		}
	}
	layout, err := t.conclude(b, chosen, role == Replica)
	if err == nil {
		t.Node(layout.Ranges[0].Nodes[0].Addr).roles.note(Primary) // so that it is never taken for a reader endpoint
	}
	return layout, err
}

func (t *Table) newBallot(seeds []string) *ballot {
	h := &t.history
	if h.lostSince.IsZero() || time.Since(h.endedAt) > goneAfter {
		h.lostSince = time.Now()
	}
	return &ballot{members: t.members.Load(), confirmed: h.confirmed, seeds: seeds}
}

// conclude returns the layout of chosen. Without one, it returns that of most seeds once
// the members have gone: they have all been replaced, or have long been silent.
func (t *Table) conclude(b *ballot, chosen *candidate, replaced bool) (Layout, error) {
	h := &t.history
	h.endedAt = time.Now()
	if chosen == nil && !b.alive && !b.first() && b.successor() != nil {
		if replaced || t.Gone() {
			chosen = b.successor()
		} else {
			t.RefreshSoon() // Keep asking, however seldom calls come.
		}
	}
	if chosen != nil || b.alive {
		h.lostSince = time.Time{}
	}
	if chosen == nil {
		return Layout{}, b.err()
	}
	h.confirmed = chosen.told > 1 || (h.confirmed && chosen.ours)
	return chosen.Layout, nil
}

// Gone reports whether the table has no deployment to stay with: it knows no node by
// ID, or none has answered for a long time. Only [Source.Layout] may call it.
func (t *Table) Gone() bool {
	since := t.history.lostSince
	return len(t.members.Load().ids) == 0 || (!since.IsZero() && time.Since(since) >= goneAfter)
}
