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
// A walk runs on its caller's goroutine, and holds one page or one listing at a time.
package scan

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redisbatch/redisbatch/internal/topology"
)

const (
	// A primary with more pending slots than maxListings is scanned, but only
	// maxPasses times, in case its slots keep moving.
	maxListings, maxPasses = 256, 2

	// maxHops bounds how often one round follows a slot to its next owner.
	maxHops = 8

	// minRounds is how many rounds in a row may finish no slot, however long they take.
	minRounds = 5
)

// errStopped unwinds a walk whose caller wants no more.
var errStopped = errors.New("the caller stopped the scan")

// Config describes a walk.
type Config struct {
	Table       *topology.Table // which is loaded
	Match, Type string          // as SCAN takes them; "" for any
	Count       int

	SlotOf  func(key string) int
	TypesOf func(ctx context.Context, keys []string) ([]string, error) // as their primaries answer TYPE

	ErrUnsettled error // for slots of which no node was seen to hold all the keys
	ErrOneNode   error // for a table of one server that is a cluster's node
}

type walk struct {
	Config
	yield func(keys []string) bool

	pending     topology.SlotSet
	passes      map[string]int  // by address
	clustered   map[string]bool // by address, for the nodes that have said
	listed      []string        // the keys of the slot that is being listed
	lastFailure error           // of a node, in this round
}

// Walk calls yield with pages of keys, none of them empty, until yield returns
// false. If it gets to the end and returns nil, it has missed no key.
func Walk(ctx context.Context, cfg Config, yield func(keys []string) bool) error {
	w := &walk{Config: cfg, yield: yield, pending: topology.AllSlots(), passes: map[string]int{}, clustered: map[string]bool{}}
	if err := w.run(ctx); !errors.Is(err, errStopped) {
		return err
	}
	return nil
}

func (w *walk) run(ctx context.Context) error {
	fruitless, progressAt := 0, time.Now()
	for {
		before := w.pending
		if err := w.round(ctx); err != nil || w.pending.IsEmpty() {
			return err
		}
		fruitless++
		if w.pending != before {
			fruitless, progressAt = 0, time.Now()
		}
		if fruitless >= minRounds && time.Since(progressAt) > longPatience {
			return errors.Join(fmt.Errorf("%w: the scan could not cover %d slots", w.ErrUnsettled, w.pending.Count()), w.lastFailure)
		}
		if _, err := w.refresh(ctx); err != nil {
			return err
		}
	}
}

// round gives each pending slot one more chance, at the primary that the table names.
func (w *walk) round(ctx context.Context) error {
	w.lastFailure = nil
	for addr, slots := range groupSlots(w.pending, w.ownerOf) {
		if err := w.visit(ctx, addr, *slots); err != nil && !errors.Is(err, errElsewhere) {
			return err
		}
	}
	return nil
}

// ownerOf returns the address that the table has for slot, or "".
func (w *walk) ownerOf(slot int) string {
	if owner := w.Table.Owner(uint16(slot)); owner != nil {
		return owner.Addr
	}
	return ""
}

func (w *walk) visit(ctx context.Context, addr string, slots topology.SlotSet) error {
	clustered, err := w.isClustered(ctx, addr, slots)
	if err != nil {
		return err
	}
	if !clustered || slots.Count() > maxListings && w.passes[addr] < maxPasses {
		seen, err := w.scan(ctx, addr, slots, func(v *view) topology.SlotSet { return v.whole })
		w.pending = w.pending.Minus(seen.whole)
		w.passes[addr]++
		return err
	}

	var large topology.SlotSet
	for slot := range slots.All() {
		if w.ownerOf(slot) != addr { // The node has failed over meanwhile.
			continue
		}
		switch err := w.chase(ctx, addr, slot); {
		case errors.Is(err, errTooLarge):
			large.Add(slot)
		case err != nil && !errors.Is(err, errElsewhere):
			return err
		}
	}
	if large.IsEmpty() {
		return nil
	}
	_, err = w.cover(ctx, addr, large, w.scan)
	return err
}

// chase lists one slot, and follows it if it has moved. It yields only afterwards,
// so that a slow caller does not give the slot time to move again.
func (w *walk) chase(ctx context.Context, addr string, slot int) error {
	var only topology.SlotSet
	only.Add(slot)
	for hop := 0; hop < maxHops && addr != ""; hop++ {
		w.listed = nil
		last, err := w.cover(ctx, addr, only, w.list)
		if err != nil {
			return err
		}
		if !w.pending.Has(slot) {
			return w.yieldListed(ctx)
		}
		addr = last.ownerOf(slot)
	}
	return nil
}

// cover applies both rules to the slots of the node at addr, and returns that
// node's latest view.
func (w *walk) cover(ctx context.Context, addr string, slots topology.SlotSet, read pass) (*view, error) {
	source, err := read(ctx, addr, slots, func(v *view) topology.SlotSet { return v.owned })
	if err != nil {
		return nil, err
	}
	w.pending = w.pending.Minus(source.whole)
	last := source.last
	for targetAddr, moving := range groupSlots(source.held.Minus(source.whole), last.targetOf) {
		target, err := read(ctx, targetAddr, *moving, func(v *view) topology.SlotSet { return v.arriving })
		if errors.Is(err, errElsewhere) {
			w.introduceTarget(ctx, moving.First())
		}
		if err != nil {
			return nil, err
		}
		if last, _, err = w.look(ctx, addr, *moving, nil); err != nil {
			return nil, err
		}
		w.pending = w.pending.Minus(target.whole)
		if last.runID == source.first.runID && last.epoch == source.first.epoch {
			w.pending = w.pending.Minus(target.held.And(last.owned))
		}
	}
	return last, nil
}

// introduceTarget reads a missing key of a migrating slot, for the next round's sake.
// go-redis cannot reach a Redis 6.2 primary without slots until an ASK has named it.
func (w *walk) introduceTarget(ctx context.Context, slot int) {
	for i := 0; ; i++ {
		if key := "redisbatch:scan:" + strconv.Itoa(i); w.SlotOf(key) == slot {
			_, _ = w.TypesOf(ctx, []string{key})
			return
		}
	}
}

// yieldListed filters a listing as the server filters a SCAN.
func (w *walk) yieldListed(ctx context.Context) error {
	keys := w.listed
	w.listed = nil
	if w.Match != "" {
		keys = slices.DeleteFunc(keys, func(key string) bool { return !matches(w.Match, key) })
	}
	for page := range slices.Chunk(keys, w.Count) {
		page, err := w.ofType(ctx, page)
		if err != nil {
			return err
		}
		if err := w.emit(ctx, page); err != nil {
			return err
		}
	}
	return nil
}

func (w *walk) ofType(ctx context.Context, keys []string) (kept []string, err error) {
	if w.Type == "" {
		return keys, nil
	}
	types, err := w.TypesOf(ctx, keys)
	for i, name := range types {
		if strings.EqualFold(name, w.Type) {
			kept = append(kept, keys[i])
		}
	}
	return kept, err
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
