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
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/direct"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/topology"
)

const (
	heartbeat = 250 * time.Millisecond

	// validity is how long a heartbeat keeps Watches valid, from when it was sent.
	validity = time.Second

	// Up to this many primaries, every heartbeat is CLUSTER NODES.
	smallCluster = 8

	// A connection is replaced when a reply has taken replyTimeout. The pause
	// before the next doubles up to lastRetry, or lastRefusedRetry if the server
	// has said no.
	replyTimeout     = 2 * time.Second
	firstRetry       = 25 * time.Millisecond
	lastRetry        = 500 * time.Millisecond
	lastRefusedRetry = 5 * time.Second
)

// Config describes a [Tracker].
type Config struct {
	Table    *topology.Table
	Dialer   *direct.Dialer
	Prefix   string
	OnChange func(keys []string)
	OnError  func(error)
}

// A Tracker keeps a link to each primary, and a term for each slot.
type Tracker struct {
	cfg    Config
	ctx    context.Context
	cancel context.CancelFunc
	wake   chan struct{} // has the links reviewed; of capacity 1

	running sync.WaitGroup // every goroutine but supervise's
	stopped chan struct{}  // closed when they have all ended

	terms [topology.NumSlots]atomic.Pointer[term] // nil if no Watch is valid; written with mu held

	mu        sync.Mutex
	links     map[string]*link  // by address
	members   map[string]member // by ID; what the links know
	version   int               // counts the signs that the links' members may be out of date
	redirects uint64            // the Table's count, when it was last looked at

	// When a link last sent CLUSTER NODES, and last sent one that was answered.
	askedAt, answeredAt time.Time
}

// Start returns a Tracker that runs until it is closed or ctx ends.
func Start(ctx context.Context, cfg Config) *Tracker {
	t := &Tracker{cfg: cfg, wake: make(chan struct{}, 1), stopped: make(chan struct{}), links: map[string]*link{}}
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
	t.assign()
}

// supervise reviews the links until t.ctx ends.
func (t *Tracker) supervise() {
	tick := time.NewTicker(heartbeat)
	defer tick.Stop()
	for reported := false; t.ctx.Err() == nil; {
		tableChanged := t.cfg.Table.Changed()
		if err := t.cfg.Table.Await(t.ctx, time.Now()); err == nil {
			t.review()
		} else if !reported {
			reported = true
			t.report(err)
		}
		select {
		case <-tick.C:
		case <-t.wake:
		case <-tableChanged:
		case <-t.ctx.Done():
		}
	}
}

// review starts and stops links, so that there is one to each primary.
func (t *Tracker) review() {
	t.mu.Lock()
	defer t.mu.Unlock()
	wanted, tableIsOld := t.primaries()
	if tableIsOld {
		t.cfg.Table.RefreshSoon()
	}
	reassign := false
	for addr, l := range t.links {
		// A server that is no cluster node does not say when the table gives it other slots.
		reassign = reassign || !wanted[addr] || l.contact != nil && l.members == nil
		if !wanted[addr] {
			l.stop()
			delete(t.links, addr)
		}
	}
	for addr := range wanted {
		if t.links[addr] == nil {
			t.links[addr] = startLink(t, addr)
		}
	}
	if reassign {
		t.assign()
	}
}

// primaries returns the addresses to keep links to. The table's are preferred,
// as the Client is known to reach those. But it lacks a primary that has no slot
// yet, which takes writes as soon as it begins to import one.
func (t *Tracker) primaries() (wanted map[string]bool, tableIsOld bool) {
	wanted = map[string]bool{}
	reached := map[string]bool{} // by ID
	var last *topology.Node
	for slot := range uint16(topology.NumSlots) {
		n := t.cfg.Table.Owner(slot)
		if n == nil || n == last {
			continue
		}
		wanted[n.Addr], last = true, n
		switch l := t.links[n.Addr]; {
		case l == nil:
		case l.members != nil:
			reached[l.members[0].ID] = true
			tableIsOld = tableIsOld || len(l.members[0].Slots) == 0
		case l.unreachable:
			tableIsOld = true
		}
	}
	for id, m := range t.members {
		if m.Primary && !m.Failed && m.Addr != "" && !reached[id] && !wanted[m.Addr] {
			wanted[m.Addr] = true
			tableIsOld = tableIsOld || len(m.Slots) > 0
		}
	}
	return wanted, tableIsOld
}

// A member is the best that is known of a node.
type member struct {
	*topology.Member
	contact *contact // nil unless the node has said this itself
}

// mergeMembers returns, by ID, what each node says of itself, or else the latest
// that another says of it.
func (t *Tracker) mergeMembers() map[string]member {
	all := map[string]member{}
	for _, l := range t.links {
		for i := range l.members {
			m := &l.members[i]
			switch known, ok := all[m.ID]; {
			case i == 0 && (known.contact == nil || m.Addr < known.Addr): // of two links to a node, always the same
				all[m.ID] = member{m, l.contact}
			case !ok || known.contact == nil && m.Epoch > known.Epoch:
				all[m.ID] = member{Member: m}
			}
		}
	}
	return all
}

// assign gives a new term to each slot whose writes now go elsewhere.
func (t *Tracker) assign() {
	var current *term // shared by a run of slots
	t.members = t.mergeMembers()
	termOf := t.plan()
	for slot := range t.terms {
		switch want, old := termOf(slot), t.terms[slot].Load(); {
		case want.owner == nil:
			if old != nil {
				t.terms[slot].Store(nil)
			}
		case old == nil || *old != want:
			if current == nil || *current != want {
				current = new(want)
			}
			t.terms[slot].Store(current)
		}
	}
}

// plan returns what each slot's term should be. One without an owner is none.
func (t *Tracker) plan() func(slot int) term {
	if t.ctx.Err() != nil {
		return func(int) term { return term{} }
	}
	members := t.members
	if len(members) == 0 { // the servers are no cluster, so the table says who owns what
		return func(slot int) term {
			if n := t.cfg.Table.Owner(uint16(slot)); n != nil && t.links[n.Addr] != nil {
				return term{owner: t.links[n.Addr].contact}
			}
			return term{}
		}
	}

	var owners [topology.NumSlots]*member
	for _, m := range members {
		for _, span := range m.Slots {
			for slot := span.Start; slot <= span.End; slot++ {
				switch rival := owners[slot]; {
				case rival == nil || m.Epoch > rival.Epoch:
					owners[slot] = &m
				case m.Epoch == rival.Epoch:
					owners[slot] = &member{Member: m.Member} // disputed
				}
			}
		}
	}
	return func(slot int) term {
		owner := owners[slot]
		if owner == nil {
			return term{}
		}
		id, migrating := owner.Migrating[slot]
		if migrating && members[id].contact == nil {
			return term{}
		}
		if migrating {
			return term{owner.contact, members[id].contact}
		}
		return term{owner: owner.contact}
	}
}

// needsMembers reports whether the heartbeat that l is about to send must be CLUSTER
// NODES. Its last took roundTrip.
func (t *Tracker) needsMembers(l *link, roundTrip time.Duration) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := t.cfg.Table.Redirects(); n != t.redirects {
		t.redirects = n
		t.version++
	}
	now := time.Now()
	nextReply := now.Add(heartbeat + 2*roundTrip + heartbeat/2) // with a margin
	if len(t.links) > smallCluster && l.version == t.version && settled(l.members) &&
		now.Sub(t.askedAt) < heartbeat && t.heardFromAll().Add(validity).After(nextReply) {
		return false
	}
	l.version, t.askedAt = t.version, now
	return true
}

// settled reports whether members come from a primary that is moving no slot, and
// is not cut off from news of the others.
func settled(members []topology.Member) bool {
	return members != nil && members[0].Primary && len(members[0].Migrating)+len(members[0].Importing) == 0 &&
		!slices.ContainsFunc(members, func(m topology.Member) bool { return m.Doubted })
}

// heardFromAll returns the time up to which every primary is known, and has
// reported its writes.
func (t *Tracker) heardFromAll() time.Time {
	earliest := t.answeredAt
	for _, l := range t.links {
		if l.heardAt.Before(earliest) {
			earliest = l.heardAt
		}
	}
	return earliest
}

// heardRole records that l's node was a primary at the time sent.
func (t *Tracker) heardRole(l *link, sent time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	l.heardAt = sent
	if !l.contact.holds(time.Now()) {
		t.version++ // only CLUSTER NODES can begin a new contact
	} else if l.version == t.version {
		l.contact.extend(t.heardFromAll().Add(validity))
	}
}

// heardMembers records the reply to CLUSTER NODES that was sent at the time sent.
// members is nil for a primary that is no cluster node.
func (t *Tracker) heardMembers(l *link, sent time.Time, members []topology.Member) {
	t.mu.Lock()
	defer t.mu.Unlock()
	changed := !reflect.DeepEqual(l.members, members)
	if l.contact == nil || !l.contact.holds(time.Now()) { // its slots may have left and come back
		l.contact, changed = newContact(), true
	}
	if l.heardAt, l.unreachable = sent, false; sent.After(t.answeredAt) {
		t.answeredAt = sent
	}
	if changed {
		l.members = members
		t.version++
		t.assign() // before extend, so that a slot which the node has lost gains no time
		select {
		case t.wake <- struct{}{}:
		default:
		}
	}
	l.contact.extend(sent.Add(validity))
}

// reset ends the terms of l's node and begins new ones: any of its keys may have
// changed, but the connection is sound.
func (t *Tracker) reset(l *link) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if old := l.contact; old != nil {
		l.contact = &contact{began: old.began}
		l.contact.lasts.Store(old.lasts.Load())
		old.end()
		t.version++
		t.assign()
	}
}

// lost ends the terms of l's node, and reports whether it was working till now.
func (t *Tracker) lost(l *link, unreachable bool) (wasWorking bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if wasWorking = l.contact != nil; wasWorking {
		l.contact.end()
	}
	l.contact, l.heardAt, l.members, l.unreachable = nil, time.Time{}, nil, unreachable
	t.members = t.mergeMembers()
	return wasWorking
}

// report does not wait for OnError, which must not hold up a new connection.
func (t *Tracker) report(err error) {
	if t.cfg.OnError == nil || t.ctx.Err() != nil || errors.Is(err, context.Canceled) {
		return
	}
	t.running.Go(func() {
		_ = lane.Protect(func() error { // there is nobody to tell of its panic
			t.cfg.OnError(err)
			return nil
		})
	})
}
