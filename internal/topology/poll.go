package topology

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/redisbatch/redisbatch/internal/callback"
)

// An AskFunc asks a node for the layout.
type AskFunc func(context.Context, *Node) (Layout, error)

// A poll asks nodes for the layout until their answers decide it.
type poll struct {
	table  *Table
	ask    AskFunc
	ballot *ballot

	queue   []*Node // yet to be asked
	asked   map[*Node]bool
	pending int
	answers chan Answer
}

// run asks one node, another if its answer is not enough, and twice as many each time that
// they fail or are late. So trouble on one node costs the others one request, and many
// silent nodes delay the answer only briefly.
//
// The first poll asks every seed at once, because a call is waiting and nothing is known of their health.
func (p *poll) run(ctx context.Context, thorough bool) *candidate {
	b := p.ballot
	rand.Shuffle(len(p.queue), func(i, j int) { p.queue[i], p.queue[j] = p.queue[j], p.queue[i] })
	p.sortQueue()
	// A seed comes second, since its name may lead somewhere when every member's address is dead.
	if i := slices.IndexFunc(p.queue, func(n *Node) bool { return !b.members.lists(n.Addr) && slices.Contains(b.seeds, n.Addr) }); i > 1 {
		p.queue[1], p.queue[i] = p.queue[i], p.queue[1]
	}

	var late <-chan time.Time // nil once every pending answer is late
	for batch := 1; ctx.Err() == nil; {
		if b.fallback() != nil { // A second opinion is not worth waiting for a suspect.
			p.queue = slices.DeleteFunc(p.queue, (*Node).Suspect)
		}
		if len(p.queue) > 0 {
			late = time.After(p.start(ctx, batch))
		} else if p.pending == 0 || (late == nil && b.fallback() != nil) {
			break
		}

		var c *candidate
		select {
		case a := <-p.answers:
			p.pending--
			c = b.count(a)
		case <-late:
			late = nil
		case <-ctx.Done():
		}
		if winner := b.winner(p.pending, thorough); winner != nil {
			return winner
		}

		batch = min(2*batch, NumSlots)
		switch rival := b.rival(); {
		case !b.first():
			if c != nil && c.ours && c.told > 0 {
				p.enlist(c.Layout)
				batch = 1
			}
		case rival != nil && p.pending == 0 && b.members.next(rival.Layout, nil).recognises(b.candidates[0].Layout):
			// Two views of one cluster tie, so its other primaries can decide.
			p.enlist(rival.Layout)
			p.enlist(b.candidates[0].Layout)
		case c != nil:
			late = time.After(SeedPatience)
		}
	}
	return b.fallback()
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
	rank := map[*Node]int{}
	for _, n := range p.queue {
		for _, drawback := range []bool{n.Suspect(), n.Stats().Conns == 0, !n.listed.Load(), !p.ballot.members.lists(n.Addr)} {
			rank[n] *= 2
			if drawback {
				rank[n]++
			}
		}
	}
	slices.SortStableFunc(p.queue, func(a, b *Node) int { return rank[a] - rank[b] })
}

// start asks up to count of the queued nodes, and returns when the slowest is late.
func (p *poll) start(ctx context.Context, count int) (lateAfter time.Duration) {
	lateAfter = refreshInterval / 2 // Less would take a busy CPU in this process for a slow node.
	if p.ballot.first() || count > len(p.queue) {
		count = len(p.queue)
	}
	for _, n := range p.queue[:count] {
		p.asked[n] = true
		lateAfter = max(lateAfter, n.LateAfter())
		var layout Layout
		go callback.Run(func() (err error) {
			layout, err = p.ask(ctx, n)
			return err
		}, func(err error) {
			select {
			case p.answers <- Answer{n.Addr, layout, err}:
			case <-ctx.Done():
			}
		})
	}
	p.queue = p.queue[count:]
	p.pending += count
	return lateAfter
}
