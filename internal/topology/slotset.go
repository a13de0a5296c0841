package topology

import "math/bits"

// A SlotSet has a bit for each slot. The zero value is empty.
type SlotSet [NumSlots / 64]uint64

// AllSlots returns the set of every slot.
func AllSlots() (s SlotSet) {
	for i := range s {
		s[i] = ^uint64(0)
	}
	return s
}

// Add puts slot in the set.
func (s *SlotSet) Add(slot int) { s[uint(slot)/64] |= 1 << (uint(slot) % 64) }

// AddSpan puts the slots of span in the set.
func (s *SlotSet) AddSpan(span Span) {
	for slot := span.Start; slot <= span.End; slot = (slot | 63) + 1 {
		s[slot/64] |= ^uint64(0) >> (63 - min(span.End-slot, 63)) << (slot % 64)
	}
}

// Has reports whether slot is in the set.
func (s *SlotSet) Has(slot int) bool { return s[uint(slot)/64]&(1<<(uint(slot)%64)) != 0 }

// IsEmpty reports whether the set has no slot.
func (s *SlotSet) IsEmpty() bool { return *s == SlotSet{} }

// Count returns the number of slots in the set.
func (s *SlotSet) Count() (n int) {
	for _, word := range s {
		n += bits.OnesCount64(word)
	}
	return n
}

// All yields the slots in ascending order.
func (s *SlotSet) All(yield func(slot int) bool) {
	for i, word := range s {
		for ; word != 0; word &= word - 1 {
			if !yield(64*i + bits.TrailingZeros64(word)) {
				return
			}
		}
	}
}

// First returns the lowest slot, or -1.
func (s *SlotSet) First() int {
	for slot := range s.All {
		return slot
	}
	return -1
}

// And returns the slots that are in both sets.
func (s SlotSet) And(other SlotSet) SlotSet { return s.Minus(s.Minus(other)) }

// Minus returns the slots of s that are not in other.
func (s SlotSet) Minus(other SlotSet) SlotSet {
	for i := range s {
		s[i] &^= other[i]
	}
	return s
}
