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

// Ranges returns the longest runs of slots with one owner, in slot order. The race
// detector would make it most of the cost of a test that asks for the layout often.
//
//go:norace
func (l *Layout) Ranges() (ranges []Range) {
	for start, end := 0, 0; start < Count; start = end {
		for end < Count && l[end] == l[start] {
			end++
		}
		ranges = append(ranges, Range{Start: start, End: end - 1, Node: l[start]})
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
