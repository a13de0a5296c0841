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

// A survey asks nodes for the layout until their answers decide it.
type survey struct {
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
// The first survey asks every seed at once, because a call is waiting and nothing is known of their health.
func (s *survey) run(ctx context.Context, thorough bool) *candidate {
	b := s.ballot
	rand.Shuffle(len(s.queue), func(i, j int) { s.queue[i], s.queue[j] = s.queue[j], s.queue[i] })
	s.sortQueue()
	// A seed comes second, since its name may lead somewhere when every member's address is dead.
	if i := slices.IndexFunc(s.queue, func(n *Node) bool { return !b.members.lists(n.Addr) && slices.Contains(b.seeds, n.Addr) }); i > 1 {
		s.queue[1], s.queue[i] = s.queue[i], s.queue[1]
	}

	var late <-chan time.Time // nil once every pending answer is late
	for batch := 1; ctx.Err() == nil; {
		if b.fallback() != nil { // A second opinion is not worth waiting for a suspect.
			s.queue = slices.DeleteFunc(s.queue, (*Node).Suspect)
		}
		if len(s.queue) > 0 {
			late = time.After(s.start(ctx, batch))
		} else if s.pending == 0 || (late == nil && b.fallback() != nil) {
			break
		}

		var c *candidate
		select {
		case a := <-s.answers:
			s.pending--
			c = b.count(a)
		case <-late:
			late = nil
		case <-ctx.Done():
		}
		if winner := b.winner(s.pending, thorough); winner != nil {
			return winner
		}

		batch = min(2*batch, NumSlots)
		switch rival := b.rival(); {
		case !b.first():
			if c != nil && c.ours && c.told > 0 {
				s.enlist(c.Layout)
				batch = 1
			}
		case rival != nil && s.pending == 0 && b.members.next(rival.Layout, nil).recognises(b.candidates[0].Layout):
			// Two views of one cluster tie, so its other primaries can decide.
			s.enlist(rival.Layout)
			s.enlist(b.candidates[0].Layout)
		case c != nil:
			late = time.After(SeedPatience)
		}
	}
	return b.fallback()
}

// enlist queues the primaries of layout, whose own answers show whether they can be
// dialled and agree.
func (s *survey) enlist(layout Layout) {
	for _, r := range layout.Ranges {
		if n := s.table.Node(r.Nodes[0].Addr); !s.asked[n] && !slices.Contains(s.queue, n) {
			s.queue = append(s.queue, n)
		}
	}
	s.sortQueue()
}

// sortQueue puts the healthy before the suspect, then those that need no dial before
// those that do, and then members before others. With New no connection is counted,
// so the nodes in use come first.
func (s *survey) sortQueue() {
	rank := map[*Node]int{}
	for _, n := range s.queue {
		for _, drawback := range []bool{n.Suspect(), n.Stats().Conns == 0, !n.listed.Load(), !s.ballot.members.lists(n.Addr)} {
			rank[n] *= 2
			if drawback {
				rank[n]++
			}
		}
	}
	slices.SortStableFunc(s.queue, func(a, b *Node) int { return rank[a] - rank[b] })
}

// start asks up to count of the queued nodes, and returns when the slowest is late.
func (s *survey) start(ctx context.Context, count int) (lateAfter time.Duration) {
	lateAfter = refreshInterval / 2 // Less would take a busy CPU in this process for a slow node.
	if s.ballot.first() || count > len(s.queue) {
		count = len(s.queue)
	}
	for _, n := range s.queue[:count] {
		s.asked[n] = true
		lateAfter = max(lateAfter, n.LateAfter())
		var layout Layout
		go callback.Run(func() (err error) {
			layout, err = s.ask(ctx, n)
			return err
		}, func(err error) {
			select {
			case s.answers <- Answer{n.Addr, layout, err}:
			case <-ctx.Done():
			}
		})
	}
	s.queue = s.queue[count:]
	s.pending += count
	return lateAfter
}
