package scan

import (
	"context"
	"errors"
	"slices"
	"strconv"

	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// maxListed bounds the keys of one listing, and so a walk's memory.
const maxListed = 20_000

var errTooLarge = errors.New("the slot has too many keys to list")

// A pass reads the keys that the node at addr has in slots. It gives a slot up at
// the first page whose view does not have it among holds.
type pass func(ctx context.Context, addr string, slots topology.SlotSet, holds func(*view) topology.SlotSet) (sighting, error)

// A sighting is what a pass has seen, from its first page to its last.
type sighting struct {
	first, last *view
	held        topology.SlotSet // the slots that were not given up
	whole       topology.SlotSet // those of them that were whole at every page
}

func (s *sighting) add(v *view, holds func(*view) topology.SlotSet) {
	if s.first == nil {
		s.first = v
	}
	s.last, s.held, s.whole = v, s.held.And(holds(v)), s.whole.And(v.whole)
}

// scan is a pass by SCAN. It yields as it goes.
func (w *walk) scan(ctx context.Context, addr string, slots topology.SlotSet, holds func(*view) topology.SlotSet) (sighting, error) {
	seen := sighting{held: slots, whole: slots}
	for cursor := "0"; ; {
		v, reply, err := w.look(ctx, addr, seen.held, w.scanCommand(cursor))
		if err != nil {
			return sighting{}, err
		}
		restarted := seen.last != nil && seen.last.runID != v.runID
		seen.add(v, holds)
		if restarted { // The cursor was another process's, which orders its keys differently.
			cursor = "0"
			continue
		}
		fields := resp.Elements(reply)
		if len(fields) != 2 || fields[1][0].Kind != resp.List {
			return sighting{}, &topology.Error{Addr: addr, Err: resp.ErrProtocol}
		}
		keys := slices.DeleteFunc(texts(fields[1]), func(key string) bool { return !seen.held.Has(w.SlotOf(key)) })
		if err := w.emit(ctx, keys); err != nil {
			return sighting{}, err
		}
		cursor = string(fields[0][0].Data)
		if cursor == "0" || seen.held.IsEmpty() {
			return seen, nil
		}
	}
}

func (w *walk) scanCommand(cursor string) []string {
	command := []string{"scan", cursor, "count", strconv.Itoa(w.Count)}
	if w.Match != "" {
		command = append(command, "match", w.Match)
	}
	if w.Type != "" {
		command = append(command, "type", w.Type)
	}
	return command
}

// list is a pass over one slot by CLUSTER GETKEYSINSLOT. It adds to w.listed.
func (w *walk) list(ctx context.Context, addr string, slots topology.SlotSet, holds func(*view) topology.SlotSet) (sighting, error) {
	v, reply, err := w.look(ctx, addr, slots, []string{"cluster", "getkeysinslot", strconv.Itoa(slots.First()), strconv.Itoa(maxListed + 1)})
	switch {
	case err != nil:
		return sighting{}, err
	case reply[0].Kind != resp.List:
		return sighting{}, &topology.Error{Addr: addr, Err: resp.ErrProtocol}
	case reply[0].Len > maxListed:
		return sighting{}, errTooLarge
	}
	seen := sighting{held: slots, whole: slots}
	seen.add(v, holds)
	w.listed = append(w.listed, texts(reply)...)
	return seen, nil
}

// texts returns the elements of a list of strings.
func texts(list []resp.Value) []string {
	all := make([]string, len(list)-1)
	for i, element := range list[1:] {
		all[i] = string(element.Data)
	}
	return all
}
