// Package scan walks the keys of a cluster whose slots may move meanwhile. It owns
// the proof that no key is missed.
//
// A SCAN returns every key that its node holds at the moment of each page. So each
// page is read in one transaction with the node's CLUSTER NODES, and a slot is done
// when one of these has been seen:
//
//  1. One node owned the slot, and was not migrating it, at every page of a pass.
//     What happened between the pages does not matter.
//  2. The slot's source was read to the end, and then its target, and all that time
//     the source kept the slot and its epoch. Keys then moved in one direction only,
//     since a node takes a higher epoch when a slot comes back to it.
//
// Nearly all slots are done by one pass over each primary. Each of the rest is listed
// with CLUSTER GETKEYSINSLOT, a pass of one page, which even a slot that never rests
// cannot escape for long. Only a slot that is too large for that is scanned again.
//
// The passes over whole primaries run at once, each on a goroutine that holds two
// pages at most. Listings, and all of Config's and the caller's functions, run on
// the caller's goroutine.
package scan

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch/internal/topology"
)

const (
	// A primary is scanned if more than one in scanShare of its slots is pending, but
	// only maxPasses times, in case they keep moving. Otherwise they are listed.
	scanShare = 16
	maxPasses = 2

	// minRounds is how many rounds in a row may finish no slot, however long they take.
	minRounds = 5
)

// errStopped unwinds a walk whose caller wants no more.
var errStopped = errors.New("the caller stopped the scan")

// Config describes a walk.
type Config struct {
	Table       *topology.Table // which is loaded
	Match, Type string          // as SCAN takes them; "" for any
	Count       int             // 0 for the default
	Patience    time.Duration   // how long a failover may take, where the table cannot show that one is possible

	TypesOf func(ctx context.Context, keys []string) ([]string, error) // as their primaries answer TYPE

	ErrUnsettled error // for slots of which no node was seen to hold all the keys
	ErrOneNode   error // for a table of one server that is a cluster's node
}

// A walk is changed only by its caller's goroutine.
type walk struct {
	Config
	nodes *nodes
	yield func(keys []string) bool

	pending topology.SlotSet
	passes  map[string]int // by address
	listed  []string       // the keys of the slot that is being listed
}

// Walk calls yield with pages of keys, none of them empty, until yield returns
// false. If it gets to the end and returns nil, it has missed no key.
func Walk(ctx context.Context, cfg Config, yield func(keys []string) bool) error {
	w := &walk{
		Config: cfg, nodes: &nodes{Config: &cfg}, yield: yield,
		pending: topology.AllSlots(), passes: map[string]int{},
	}
	if err := w.run(ctx); !errors.Is(err, errStopped) {
		return err
	}
	return nil
}

func (w *walk) run(ctx context.Context) error {
	idleRounds := 0
	progressAt := time.Now()
	for {
		before := w.pending
		if err := w.round(ctx); err != nil || w.pending.IsEmpty() {
			return err
		}
		idleRounds++
		if w.pending != before {
			idleRounds = 0
			progressAt = time.Now()
		}
		if idleRounds >= minRounds && time.Since(progressAt) > longWait {
			return errors.Join(fmt.Errorf("%w: the scan could not cover %d slots", w.ErrUnsettled, w.pending.Count()), *w.nodes.lastFailure.Load())
		}
		if _, err := w.nodes.refresh(ctx); err != nil {
			return err
		}
	}
}

// round gives each pending slot one more chance, at the primary that the table names.
func (w *walk) round(ctx context.Context) error {
	w.nodes.lastFailure.Store(new(error))
	toScan := map[string]topology.SlotSet{}
	toList := map[string]topology.SlotSet{}
	for addr, owned := range groupSlots(topology.AllSlots(), w.nodes.ownerOf) {
		slots := owned.And(w.pending)
		clustered, _ := w.nodes.clustered.Load(addr)
		switch {
		case slots.IsEmpty():
		case clustered != true || (slots.Count() > owned.Count()/scanShare && w.passes[addr] < maxPasses):
			toScan[addr] = slots
			w.passes[addr]++
		default:
			toList[addr] = slots
		}
	}
	// The listings come first, while the table is fresh.
	for addr, slots := range toList {
		if err := w.listEach(ctx, addr, slots); err != nil && !errors.Is(err, errElsewhere) {
			return err
		}
	}
	return w.scanAtOnce(ctx, toScan)
}

// scanAtOnce makes a pass over each of several primaries, and yields their pages
// as they come. It leaves no goroutine behind.
func (w *walk) scanAtOnce(ctx context.Context, shares map[string]topology.SlotSet) error {
	var passes sync.WaitGroup
	defer passes.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	type outcome struct {
		done topology.SlotSet
		err  error
	}
	pages := make(chan *page)
	outcomes := make(chan *outcome, len(shares))
	scan := w.scanTo(func(ctx context.Context, p *page) error {
		select {
		case pages <- p:
		case <-ctx.Done():
		}
		return ctx.Err()
	})
	for addr, slots := range shares {
		passes.Go(func() {
			seen, err := scan(ctx, addr, slots, func(v *view) topology.SlotSet { return v.whole })
			outcomes <- &outcome{seen.whole, err}
		})
	}
	for running := len(shares); running > 0; {
		select {
		case p := <-pages:
			if err := w.emitPage(ctx, p); err != nil {
				return err
			}
		case o := <-outcomes:
			if o.err != nil && !errors.Is(o.err, errElsewhere) {
				return o.err
			}
			w.pending = w.pending.Minus(o.done)
			running--
		}
	}
	return nil
}

func (w *walk) emit(ctx context.Context, keys []string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if len(keys) > 0 && !w.yield(keys) {
		return errStopped
	}
	return nil
}
