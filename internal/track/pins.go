package track

import "sync"

// Pins are the prefixes that a Client reads from primaries only, because they are
// tracked. A replica can still hold a value whose change has been reported, and a
// copy of that would be kept for good. The zero value has none.
type Pins struct{ prefixes sync.Map } // Its keys are *string.

// A Pin is one prefix among Pins.
type Pin struct {
	pins   *Pins
	prefix *string
}

// Add pins prefix until [Unpin].
func (p *Pins) Add(prefix string) Pin {
	p.prefixes.Store(&prefix, nil)
	return Pin{p, &prefix}
}

// All yields the pinned prefixes.
func (p *Pins) All(yield func(prefix string) bool) {
	p.prefixes.Range(func(prefix, _ any) bool { return yield(*prefix.(*string)) })
}

// Unpin removes a Pin, if it is still there. It also takes a *redisbatch.Tracker,
// which embeds its Pin. So package cache, which asks for primaries itself, can
// leave the Client's other reads alone.
func Unpin(p interface{ remove() }) { p.remove() }

func (p Pin) remove() { p.pins.prefixes.Delete(p.prefix) }
