package topology

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/redisbatch/redisbatch/internal/lane"
)

// thoroughEvery says which of the polls in a row that find a node suspect must get
// a second opinion. The node that has been answering may itself be the stale one.
const thoroughEvery = 4

// An AskFunc asks a node for the layout.
type AskFunc func(context.Context, *Node) (Layout, error)

// A history is what one poll leaves for the next. Only the refresher's goroutine uses it.
type history struct {
	troubled  int       // polls in a row that began with a suspect node in use
	lostSince time.Time // the start of the polls in a row that no member has answered
	endedAt   time.Time
	confirmed bool // see ballot
}

// AskAround returns the layout that the table should have, from the answers that
// ask gets from known nodes and seeds. Only [Source.Layout] may call it.
//
// The first layout is the one that most seeds tell. Later ones must be of the same
// cluster, until all of that has gone and most seeds tell of another.
func (t *Table) AskAround(ctx context.Context, seeds []string, ask AskFunc) (Layout, error) {
	for _, addr := range seeds {
		t.Node(addr)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	p := &poll{
		table: t, ask: ask, ballot: ballot{roster: t.roster.Load(), confirmed: t.history.confirmed, seeds: seeds, failure: ErrNoLayout},
		queue: t.allNodes(), answers: make(chan answer), asked: map[*Node]bool{},
	}
	var chosen *candidate
	if t.Loaded() {
		chosen = t.reconsider(ctx, p)
	} else {
		chosen = p.askAll(ctx)
	}
	switch {
	case chosen != nil:
		t.history.confirmed = chosen.told > 1 || t.history.confirmed && chosen.ours
		return chosen.layout, nil
	case ctx.Err() != nil:
		return Layout{}, context.Cause(ctx)
	}
	return Layout{}, p.ballot.failure
}

// reconsider runs a poll for a table that has a layout.
func (t *Table) reconsider(ctx context.Context, p *poll) *candidate {
	h, b, began := &t.history, &p.ballot, time.Now()
	if h.troubled++; !slices.ContainsFunc(p.queue, func(n *Node) bool { return n.listed.Load() && n.Suspect() }) {
		h.troubled = 0
	}
	if h.lostSince.IsZero() || began.Sub(h.endedAt) > goneAfter {
		h.lostSince = began
	}
	chosen := p.askInTurn(ctx, h.troubled > 0 && h.troubled%thoroughEvery == 0)
	h.endedAt = time.Now()

	if chosen == nil && !b.alive && b.successor() != nil {
		if t.Gone() || b.replaced == len(b.roster.byAddr) {
			chosen = b.successor()
		} else {
			t.RefreshSoon() // keep asking, however seldom calls come
		}
	}
	if chosen != nil || b.alive {
		h.lostSince = time.Time{}
	}
	return chosen
}

// Gone reports whether the table has no cluster to stay with: it knows no node by
// ID, or none has answered for a long time. Only [Source.Layout] may call it.
func (t *Table) Gone() bool {
	since := t.history.lostSince
	return len(t.roster.Load().ids) == 0 || !since.IsZero() && time.Since(since) >= goneAfter
}

// A poll asks nodes for the layout until their answers decide it.
type poll struct {
	table  *Table
	ask    AskFunc
	ballot ballot

	queue   []*Node // yet to be asked
	asked   map[*Node]bool
	pending int
	answers chan answer
}

// askAll asks every node at once, because a call is waiting and nothing is known
// of their health.
func (p *poll) askAll(ctx context.Context) *candidate {
	p.start(ctx, len(p.queue))
	var late <-chan time.Time
	for p.pending > 0 && p.ballot.first(p.pending) == nil {
		if late == nil && len(p.ballot.candidates) > 0 {
			late = time.After(seedPatience)
		}
		if _, answered := p.await(ctx, late); !answered {
			break
		}
	}
	return p.ballot.first(0)
}

// askInTurn asks one node, another if its answer is not enough, and twice as many
// each time that they fail or are late. So trouble on one node costs the others one
// request, and many silent nodes delay the answer only briefly.
func (p *poll) askInTurn(ctx context.Context, thorough bool) *candidate {
	rand.Shuffle(len(p.queue), func(i, j int) { p.queue[i], p.queue[j] = p.queue[j], p.queue[i] })
	p.sortQueue()
	// A seed comes second, since its name may lead somewhere when every known address is dead.
	if i := slices.IndexFunc(p.queue, func(n *Node) bool {
		return !p.ballot.roster.lists(n.Addr) && slices.Contains(p.ballot.seeds, n.Addr)
	}); i > 1 {
		p.queue[1], p.queue[i] = p.queue[i], p.queue[1]
	}

	var late <-chan time.Time // nil once every pending answer is late
	for batch := 1; ctx.Err() == nil; {
		if p.ballot.fallback() != nil { // a second opinion is not worth waiting for a suspect
			p.queue = slices.DeleteFunc(p.queue, (*Node).Suspect)
		}
		if len(p.queue) > 0 {
			late = time.After(p.start(ctx, batch))
		} else if p.pending == 0 || late == nil && p.ballot.fallback() != nil {
			break
		}
		c, answered := p.await(ctx, late)
		if winner := p.ballot.winner(thorough); winner != nil {
			return winner
		}
		if !answered {
			late = nil
		}
		if batch = min(2*batch, NumSlots); c != nil && c.ours && c.told > 0 {
			p.enlist(c.layout)
			batch = 1
		}
	}
	return p.ballot.fallback()
}

// enlist queues the primaries of layout, whose own answers show whether they can be
// dialled and agree.
func (p *poll) enlist(layout Layout) {
	for _, r := range layout.Ranges {
		if n := p.table.Node(r.Nodes[0].Addr); !p.asked[n] && !slices.Contains(p.queue, n) {
			p.queue = append(p.queue, n)
		}
	}
	p.sortQueue()
}

// sortQueue puts the healthy before the suspect, then those that need no dial before
// those that do, and then members before others. With New no connection is counted,
// so the nodes in use come first.
func (p *poll) sortQueue() {
	rank := make(map[*Node]int, len(p.queue))
	for _, n := range p.queue {
		for _, drawback := range []bool{n.Suspect(), n.Stats().Conns == 0, !p.table.connected(n), !p.ballot.roster.lists(n.Addr)} {
			if rank[n] *= 2; drawback {
				rank[n]++
			}
		}
	}
	slices.SortStableFunc(p.queue, func(a, b *Node) int { return rank[a] - rank[b] })
}

// start asks up to count of the queued nodes, and returns when the slowest is late.
func (p *poll) start(ctx context.Context, count int) (lateAfter time.Duration) {
	lateAfter = refreshInterval / 2 // less would take a busy CPU in this process for a slow node
	count = min(count, len(p.queue))
	for _, n := range p.queue[:count] {
		p.asked[n], lateAfter = true, max(lateAfter, n.LateAfter())
		go p.hear(ctx, n)
	}
	p.queue, p.pending = p.queue[count:], p.pending+count
	return lateAfter
}

// hear delivers one answer of n: to the request, or from the handshake of the
// connection that the request is waiting for.
func (p *poll) hear(ctx context.Context, n *Node) {
	replied := make(chan answer, 1)
	go func() {
		a := answer{addr: n.Addr, err: lane.ErrPanic} // it stands if the user's code ends this goroutine
		defer func() { replied <- a }()
		a.err = lane.Protect(func() (err error) {
			a.layout, err = p.ask(ctx, n)
			return err
		})
	}()
	a := answer{addr: n.Addr}
	select {
	case a = <-replied:
	case a.layout = <-n.greeted:
	}
	select {
	case p.answers <- a:
	case <-ctx.Done():
	}
}

// await counts the next answer, unless late or the end of ctx comes first. It returns
// the candidate that the answer was for, if any.
func (p *poll) await(ctx context.Context, late <-chan time.Time) (c *candidate, answered bool) {
	select {
	case a := <-p.answers:
		p.pending--
		return p.ballot.count(a), true
	case <-late:
	case <-ctx.Done():
	}
	return nil, false
}
