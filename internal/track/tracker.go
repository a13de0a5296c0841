// Package track follows the changes to keys over a whole cluster, with CLIENT
// TRACKING in BCAST mode on one connection to each primary.
//
// A server reports the writes that it runs, but not that it has lost a slot, been
// failed over or been cut off. So each connection also carries a heartbeat, whose
// reply comes after the notices of earlier writes. There are two kinds:
//
//   - CLUSTER NODES says which slots the node had at that moment. A slot's Watch is
//     valid while its owner, and the target of its migration if it has one, answer
//     in time.
//   - HELLO says only that the node is still a primary. That is enough while every
//     primary answers, since a write is then reported wherever its slot has gone,
//     and while one of them is asked for CLUSTER NODES in case there is a new one.
//
// The reply to the first grows with the cluster. So a large cluster gets the second
// until a node is late, something changes, or the Client is redirected.
//
// Tracker.mu is never held during I/O or a callback.
package track

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/direct"
	"github.com/redisbatch/redisbatch/internal/topology"
	"github.com/redisbatch/redisbatch/internal/wire"
)

const (
	heartbeat = 250 * time.Millisecond

	// validity is how long a heartbeat keeps Watches valid, from when it was sent.
	validity = time.Second

	// Up to this many primaries, every heartbeat is CLUSTER NODES.
	smallCluster = 8

	// A connection is replaced when a reply has taken replyTimeout. The wait before
	// the next doubles up to maxBackoff, or maxRefusedBackoff if the server has said no.
	replyTimeout      = 2 * time.Second
	minBackoff        = 25 * time.Millisecond
	maxBackoff        = 500 * time.Millisecond
	maxRefusedBackoff = 5 * time.Second
)

// Config describes a [Tracker].
type Config struct {
	Table    *topology.Table
	Dialer   *direct.Dialer
	Prefix   string
	OnChange func(keys []string)
	OnError  func(error)
}

// A Tracker keeps a feed to each primary, and a term for each slot.
type Tracker struct {
	cfg    Config
	ctx    context.Context
	cancel context.CancelFunc
	wake   chan struct{} // It has the feeds reviewed, and has room for one.

	running sync.WaitGroup // Every goroutine but supervise's.
	stopped chan struct{}  // Closed when they have all ended.

	terms terms // Written with mu held.

	mu         sync.Mutex
	feeds      map[string]*feed // By address.
	nodes      nodes            // What the feeds know.
	version    int              // Counts the signs that the feeds' views may be out of date.
	redirects  uint64           // The Table's count, when it was last looked at.
	askedAt    time.Time        // When a feed last sent CLUSTER NODES.
	answeredAt time.Time        // When a feed last sent one that was answered.
}

// Start returns a Tracker that runs until it is closed or ctx ends.
func Start(ctx context.Context, cfg Config) *Tracker {
	t := &Tracker{cfg: cfg, wake: make(chan struct{}, 1), stopped: make(chan struct{}), feeds: map[string]*feed{}}
	t.ctx, t.cancel = context.WithCancel(ctx)
	go func() {
		t.supervise()
		t.endTerms()
		t.running.Wait()
		close(t.stopped)
	}()
	return t
}

// Watch returns the current term of slot.
func (t *Tracker) Watch(slot int) Watch { return Watch{&t.terms[slot], t.terms[slot].Load()} }

// Close ends every term and closes the connections. It waits only briefly for the
// goroutines, since one may be dialling or in the user's code.
func (t *Tracker) Close() {
	t.cancel()
	t.endTerms()
	select {
	case <-t.stopped:
	case <-time.After(heartbeat):
	}
}

// endTerms is called once t.ctx has ended.
func (t *Tracker) endTerms() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.terms.set(func(int) term { return term{} })
}

// supervise reviews the feeds until t.ctx ends.
func (t *Tracker) supervise() {
	tick := time.NewTicker(heartbeat)
	defer tick.Stop()
	for failedBefore := false; t.ctx.Err() == nil; {
		tableChanged := t.cfg.Table.Changed()
		if err := t.cfg.Table.Await(t.ctx, time.Now()); err == nil {
			t.review()
		} else if !failedBefore {
			failedBefore = true
			t.onError(err)
		}
		select {
		case <-tick.C:
		case <-t.wake:
		case <-tableChanged:
		case <-t.ctx.Done():
		}
	}
}

// review starts and stops feeds, so that there is one to each primary.
func (t *Tracker) review() {
	t.mu.Lock()
	defer t.mu.Unlock()
	wanted, tableIsOld := t.primaries()
	if tableIsOld {
		t.cfg.Table.RefreshSoon()
	}
	reassign := false
	for addr, f := range t.feeds {
		// A server that is no cluster node does not say when the table gives it other slots.
		reassign = reassign || !wanted[addr] || (f.contact != nil && f.view == nil)
		if !wanted[addr] {
			f.stop()
			delete(t.feeds, addr)
		}
	}
	for addr := range wanted {
		if t.feeds[addr] == nil {
			ctx, stop := context.WithCancel(t.ctx)
			f := &feed{tracker: t, addr: addr, stop: stop}
			t.feeds[addr] = f
			t.running.Go(func() { f.run(ctx) })
		}
	}
	if reassign {
		t.assign()
	}
}

// primaries returns the addresses to keep feeds to. The table's are preferred,
// as the Client is known to reach those. But it lacks a primary that has no slot
// yet, which takes writes as soon as it begins to import one.
func (t *Tracker) primaries() (wanted map[string]bool, tableIsOld bool) {
	wanted = map[string]bool{}
	reached := map[string]bool{} // By ID.
	var last *topology.Node
	for slot := range uint16(wire.NumSlots) {
		n := t.cfg.Table.Owner(slot)
		if n == nil || n == last {
			continue
		}
		wanted[n.Addr] = true
		last = n
		switch f := t.feeds[n.Addr]; {
		case f == nil:
		case f.view != nil:
			reached[f.view[0].ID] = true
			tableIsOld = tableIsOld || len(f.view[0].Slots) == 0
		case f.unreachable:
			tableIsOld = true
		}
	}
	for id, n := range t.nodes {
		if n.Primary && !n.Failed && n.Addr != "" && !reached[id] && !wanted[n.Addr] {
			wanted[n.Addr] = true
			tableIsOld = tableIsOld || len(n.Slots) > 0
		}
	}
	return wanted, tableIsOld
}

// assign gives a new term to each slot whose writes now go elsewhere.
func (t *Tracker) assign() {
	t.nodes = mergeViews(t.feeds)
	switch {
	case t.ctx.Err() != nil: // The terms have ended, or are about to.
	case len(t.nodes) > 0:
		t.terms.set(t.nodes.termOf())
	default: // The servers are no cluster, so the table says who owns what.
		t.terms.set(func(slot int) term {
			if n := t.cfg.Table.Owner(uint16(slot)); n != nil && t.feeds[n.Addr] != nil {
				return term{owner: t.feeds[n.Addr].contact}
			}
			return term{}
		})
	}
}

// needsView reports whether the heartbeat that f is about to send must be CLUSTER
// NODES. Its last took roundTrip.
func (t *Tracker) needsView(f *feed, roundTrip time.Duration) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := t.cfg.Table.Redirects(); n != t.redirects {
		t.redirects = n
		t.version++
	}
	now := time.Now()
	nextReply := now.Add(heartbeat + 2*roundTrip + heartbeat/2) // With a margin.
	if len(t.feeds) > smallCluster && f.version == t.version && isStable(f.view) &&
		now.Sub(t.askedAt) < heartbeat && t.heardFromAll().Add(validity).After(nextReply) {
		return false
	}
	f.version = t.version
	t.askedAt = now
	return true
}

// isStable reports whether view comes from a primary that is moving no slot, and
// is not cut off from news of the others.
func isStable(view []topology.NodeInfo) bool {
	return view != nil && view[0].Primary && len(view[0].Migrating)+len(view[0].Importing) == 0 &&
		!slices.ContainsFunc(view, func(n topology.NodeInfo) bool { return n.Doubted })
}

// heardFromAll returns the time up to which every primary is known, and has
// reported its writes.
func (t *Tracker) heardFromAll() time.Time {
	earliest := t.answeredAt
	for _, f := range t.feeds {
		if f.heardAt.Before(earliest) {
			earliest = f.heardAt
		}
	}
	return earliest
}

// recordRole records that f's node was a primary at the time sent.
func (t *Tracker) recordRole(f *feed, sent time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f.heardAt = sent
	if !f.contact.covers(time.Now()) {
		t.version++ // Only CLUSTER NODES can begin a new contact.
	} else if f.version == t.version {
		f.contact.extend(t.heardFromAll().Add(validity))
	}
}

// recordView records the reply to CLUSTER NODES that was sent at the time sent.
// view is nil for a primary that is no cluster node.
func (t *Tracker) recordView(f *feed, sent time.Time, view []topology.NodeInfo) {
	t.mu.Lock()
	defer t.mu.Unlock()
	changed := !reflect.DeepEqual(f.view, view)
	if !f.contact.covers(time.Now()) { // Its slots may have left and come back.
		f.contact = newContact()
		changed = true
	}
	f.heardAt = sent
	f.unreachable = false
	if sent.After(t.answeredAt) {
		t.answeredAt = sent
	}
	if changed {
		f.view = view
		t.version++
		t.assign() // This comes before extend, so that a slot which the node has lost gains no time.
		select {
		case t.wake <- struct{}{}:
		default:
		}
	}
	f.contact.extend(sent.Add(validity))
}

// endContact ends the terms of f's node, any of whose keys may have changed. The
// next heartbeat begins new ones.
func (t *Tracker) endContact(f *feed) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f.contact.end()
}

// recordLoss records that f's connection has ended, and reports whether it had worked.
func (t *Tracker) recordLoss(f *feed, unreachable bool) (worked bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	worked = f.contact != nil
	f.contact.end()
	f.contact = nil
	f.heardAt = time.Time{}
	f.view = nil
	f.unreachable = unreachable
	t.nodes = mergeViews(t.feeds)
	return worked
}

// onError does not wait for OnError, which must not hold up a new connection.
func (t *Tracker) onError(err error) {
	if t.cfg.OnError == nil || t.ctx.Err() != nil || errors.Is(err, context.Canceled) {
		return
	}
	t.running.Go(func() {
		_ = callback.Protect(func() error { // There is nobody to tell of its panic.
			t.cfg.OnError(err)
			return nil
		})
	})
}
