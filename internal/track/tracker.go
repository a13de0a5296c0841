// Package track follows the changes to keys over a whole cluster, with CLIENT
// TRACKING in BCAST mode on one connection to each primary.
//
// A server reports the writes that it runs, but not that it has lost a slot, been
// failed over or been cut off. So each connection also carries a heartbeat,
// CLUSTER NODES. Its reply comes after the notices of earlier writes, and says
// which slots the node had at that moment. A slot is vouched for only while its
// owner, and the target of its migration if it has one, answer in time.
//
// Tracker.mu is never held during I/O or a callback.
package track

import (
	"context"
	"errors"
	"net"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/topology"
)

const (
	heartbeat = 250 * time.Millisecond

	// validity is how long a heartbeat vouches for its node, from when it was sent.
	validity = time.Second

	// A connection is replaced when a reply has taken replyTimeout. The pause
	// before the next doubles up to lastRetry, or lastRefusedRetry if the server
	// has said no.
	replyTimeout     = 2 * time.Second
	firstRetry       = 25 * time.Millisecond
	lastRetry        = 500 * time.Millisecond
	lastRefusedRetry = 5 * time.Second
)

// A Dialer makes connections whose handshake is done.
type Dialer interface {
	Dial(addr string, protocol int) (socket net.Conn, generation uint64, err error)
	// Generation changes when connections must log in again.
	Generation() uint64
}

// Config describes a [Tracker].
type Config struct {
	Table    *topology.Table
	Dialer   Dialer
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

	terms [topology.NumSlots]atomic.Pointer[term] // nil if not vouched for; written with mu held

	mu    sync.Mutex
	links map[string]*link // by address
}

// Start returns a Tracker that runs until it is closed or ctx ends.
func Start(ctx context.Context, cfg Config) *Tracker {
	t := &Tracker{cfg: cfg, wake: make(chan struct{}, 1), links: map[string]*link{}}
	t.ctx, t.cancel = context.WithCancel(ctx)
	go t.supervise()
	return t
}

// Watch returns the current term of slot.
func (t *Tracker) Watch(slot int) Watch { return Watch{&t.terms[slot], t.terms[slot].Load()} }

// Close ends every term, and has the connections closed.
func (t *Tracker) Close() {
	t.cancel()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.assign()
}

func (t *Tracker) supervise() {
	defer t.Close()
	tick := time.NewTicker(heartbeat)
	defer tick.Stop()
	for reported := false; t.ctx.Err() == nil; {
		if err := t.cfg.Table.Await(t.ctx, time.Now()); err == nil {
			t.review()
		} else if !reported {
			reported = true
			go t.report(err)
		}
		select {
		case <-tick.C:
		case <-t.wake:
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
	for id, m := range t.members() {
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

// members returns, by ID, what each node says of itself, or else the latest
// that another says of it.
func (t *Tracker) members() map[string]member {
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
	members := t.members()
	if len(members) == 0 { // the servers are no cluster, so the table has the last word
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

// heard records the reply to a heartbeat that was sent at the time sent.
func (t *Tracker) heard(l *link, sent time.Time, members []topology.Member) {
	t.mu.Lock()
	defer t.mu.Unlock()
	changed := !reflect.DeepEqual(l.members, members)
	if l.contact == nil || !l.contact.holds(time.Now()) { // its slots may have left and come back
		l.contact, changed = newContact(), true
	}
	l.members, l.unreachable = members, false
	if changed {
		t.assign() // first, so that a slot which it has lost gains no time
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
	l.contact, l.members, l.unreachable = nil, nil, unreachable
	return wasWorking
}

func (t *Tracker) report(err error) {
	if t.cfg.OnError != nil && t.ctx.Err() == nil && !errors.Is(err, context.Canceled) {
		_ = lane.Protect(func() error { // there is nobody left to tell
			t.cfg.OnError(err)
			return nil
		})
	}
}
