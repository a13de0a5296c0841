package scan

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
	"github.com/redisbatch/redisbatch/internal/wire"
)

const (
	// maxListed bounds the keys of one listing, and so its memory.
	maxListed = 20_000

	// A page is of defaultCount keys. Each comes with a view, which grows with the
	// cluster, so in a large one the pages grow too: a key pays for viewBytesPerKey
	// at most.
	defaultCount    = 1000
	viewBytesPerKey = 16
)

var errTooLarge = errors.New("the slot has too many keys to list")

// A pass reads the keys that the node at addr has in slots. It gives a slot up at
// the first page whose view does not have it among keeps.
type pass func(ctx context.Context, addr string, slots topology.SlotSet, keeps func(*view) topology.SlotSet) (coverage, error)

// A coverage is what a pass has seen, from its first page to its last.
type coverage struct {
	first, last *view
	kept        topology.SlotSet // The slots that were not given up.
	whole       topology.SlotSet // Those of them that were whole at every page.
}

func (s *coverage) add(v *view, keeps func(*view) topology.SlotSet) {
	if s.first == nil {
		s.first = v
	}
	s.last = v
	s.kept = s.kept.And(keeps(v))
	s.whole = s.whole.And(v.whole)
}

// A page is the keys in a reply to SCAN, and the slots of which they are wanted. It
// becomes strings on the caller's goroutine, while the next page is on its way.
type page struct {
	list  []resp.Value
	slots topology.SlotSet
}

func (w *walk) emitPage(ctx context.Context, p *page) error {
	return w.emit(ctx, slices.DeleteFunc(texts(p.list), func(key string) bool { return !p.slots.Has(wire.Slot(key)) }))
}

// scanTo returns a pass by SCAN, which gives its pages to emit as it goes. It
// changes nothing in w, so several may run at once.
//
// A page is emitted only when the next has been read. On some servers a cursor names
// the page's last key, and deleting that key makes the next page skip one.
func (w *walk) scanTo(emit func(context.Context, *page) error) pass {
	return func(ctx context.Context, addr string, slots topology.SlotSet, keeps func(*view) topology.SlotSet) (coverage, error) {
		seen := coverage{kept: slots, whole: slots}
		var unsent *page
		for cursor := "0"; ; {
			v, reply, err := w.nodes.runWithView(ctx, addr, seen.kept, w.scanCommand(cursor, seen.last))
			if err != nil {
				return coverage{}, err
			}
			restarted := seen.last != nil && seen.last.runID != v.runID
			seen.add(v, keeps)
			if restarted { // The cursor was another process's, which orders its keys differently.
				cursor = "0"
				continue
			}
			fields := resp.Elements(reply)
			if len(fields) != 2 || fields[1][0].Kind != resp.List {
				return coverage{}, &topology.Error{Addr: addr, Err: resp.ErrProtocol}
			}
			if unsent != nil {
				if err := emit(ctx, unsent); err != nil {
					return coverage{}, err
				}
			}
			unsent = &page{fields[1], seen.kept}
			cursor = resp.Text(fields[0])
			if cursor == "0" || seen.kept.IsEmpty() {
				return seen, emit(ctx, unsent)
			}
		}
	}
}

// scanCommand returns the SCAN for a page. last is the view that came with the
// previous page, or nil.
func (w *walk) scanCommand(cursor string, last *view) []string {
	count := cmp.Or(w.Count, defaultCount)
	if w.Count == 0 && last != nil {
		count = max(count, len(last.text)/viewBytesPerKey)
	}
	command := []string{"scan", cursor, "count", strconv.Itoa(count)}
	if w.Match != "" {
		command = append(command, "match", w.Match)
	}
	if w.Type != "" {
		command = append(command, "type", w.Type)
	}
	return command
}

// list is a pass over one slot by CLUSTER GETKEYSINSLOT. It adds to w.listed.
func (w *walk) list(ctx context.Context, addr string, slots topology.SlotSet, keeps func(*view) topology.SlotSet) (coverage, error) {
	v, reply, err := w.nodes.runWithView(ctx, addr, slots, []string{"cluster", "getkeysinslot", strconv.Itoa(slots.First()), strconv.Itoa(maxListed + 1)})
	switch {
	case err != nil:
		return coverage{}, err
	case reply[0].Kind != resp.List:
		return coverage{}, &topology.Error{Addr: addr, Err: resp.ErrProtocol}
	case reply[0].Len > maxListed:
		return coverage{}, errTooLarge
	}
	seen := coverage{kept: slots, whole: slots}
	seen.add(v, keeps)
	w.listed = append(w.listed, texts(reply)...)
	return seen, nil
}

// texts returns the elements of a list of strings. Short ones share allocations, of
// which one that is kept holds 1 KiB alive at most.
func texts(list []resp.Value) []string {
	const shared = 1 << 10
	var slab strings.Builder
	all := make([]string, len(list)-1)
	for i, element := range list[1:] {
		if size := len(element.Data); size > slab.Cap()-slab.Len() {
			slab.Reset()
			slab.Grow(max(size, min(size*(len(all)-i), shared)))
		}
		start := slab.Len()
		slab.Write(element.Data)
		all[i] = slab.String()[start:]
	}
	return all
}
