package keyslot

import "fmt"

// Layout holds the index of the node that owns each slot.
type Layout [Count]int

// Range is a run of slots with one owner. End is inclusive.
type Range struct{ Start, End, Node int }

// Even returns the layout of a new cluster: one range for each primary, in
// order. Three primaries end at 5460, 10922 and 16383.
func Even(primaries int) *Layout {
	var layout Layout
	slot := 0
	for node := range primaries {
		for end := ((node+1)*Count + primaries/2) / primaries; slot < end; slot++ {
			layout[slot] = node
		}
	}
	return &layout
}

// Ranges returns the longest runs of slots with one owner, in slot order.
func (l *Layout) Ranges() []Range {
	var ranges []Range
	for slot, node := range l {
		if last := len(ranges) - 1; last >= 0 && ranges[last].Node == node {
			ranges[last].End = slot
		} else {
			ranges = append(ranges, Range{Start: slot, End: slot, Node: node})
		}
	}
	return ranges
}

// Check returns an error unless slot is the number of a slot.
func Check(slot int) error {
	if slot < 0 || slot >= Count {
		return fmt.Errorf("slot %d is outside 0 to %d", slot, Count-1)
	}
	return nil
}
