package scan

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/redisbatch/redisbatch/internal/topology"
	"github.com/redisbatch/redisbatch/internal/wire"
)

// maxHops bounds how often one round follows a slot to its next owner.
const maxHops = 8

// listEach lists slots one by one, and then scans for those that are too large.
func (w *walk) listEach(ctx context.Context, addr string, slots topology.SlotSet) error {
	var large topology.SlotSet
	for slot := range slots.All {
		if w.nodes.ownerOf(slot) != addr { // The node has failed over meanwhile.
			continue
		}
		switch err := w.listAndFollow(ctx, addr, slot); {
		case errors.Is(err, errTooLarge):
			large.Add(slot)
		case err != nil && !errors.Is(err, errElsewhere):
			return err
		}
	}
	if large.IsEmpty() {
		return nil
	}
	_, err := w.cover(ctx, addr, large, w.scanTo(w.emitPage))
	return err
}

// listAndFollow lists one slot, and follows it if it has moved. It yields only afterwards,
// so that a slow caller does not give the slot time to move again.
func (w *walk) listAndFollow(ctx context.Context, addr string, slot int) error {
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
	for targetAddr, moving := range groupSlots(source.kept.Minus(source.whole), last.targetOf) {
		target, err := read(ctx, targetAddr, *moving, func(v *view) topology.SlotSet { return v.arriving })
		if errors.Is(err, errElsewhere) {
			w.introduceTarget(ctx, moving.First())
		}
		if err != nil {
			return nil, err
		}
		if last, _, err = w.nodes.runWithView(ctx, addr, *moving, nil); err != nil {
			return nil, err
		}
		w.pending = w.pending.Minus(target.whole)
		if last.runID == source.first.runID && last.self.Epoch == source.first.self.Epoch {
			w.pending = w.pending.Minus(target.kept.And(last.owned))
		}
	}
	return last, nil
}

// introduceTarget reads a missing key of a migrating slot, for the next round's sake.
// go-redis cannot reach a Redis 6.2 primary without slots until an ASK has named it.
func (w *walk) introduceTarget(ctx context.Context, slot int) {
	for i := 0; ; i++ {
		if key := "redisbatch:scan:" + strconv.Itoa(i); wire.Slot(key) == slot {
			_, _ = w.TypesOf(ctx, []string{key})
			return
		}
	}
}

// yieldListed filters a listing as the server filters a SCAN.
func (w *walk) yieldListed(ctx context.Context) error {
	keys := w.listed
	w.listed = nil
	keys = slices.DeleteFunc(keys, func(key string) bool { return !matches(cmp.Or(w.Match, "*"), key) })
	for page := range slices.Chunk(keys, cmp.Or(w.Count, defaultCount)) {
		kept := page
		if w.Type != "" {
			types, err := w.TypesOf(ctx, page)
			if err != nil {
				return err
			}
			kept = nil
			for i, name := range types {
				if strings.EqualFold(name, w.Type) {
					kept = append(kept, page[i])
				}
			}
		}
		if err := w.emit(ctx, kept); err != nil {
			return err
		}
	}
	return nil
}
