package track

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// Pins are the prefixes that a Client reads from primaries only, because they are
// tracked. A replica can still hold a value whose change has been reported, and a
// copy of that would be kept for good. The zero value has none.
type Pins struct {
	mu       sync.Mutex // for writers, who replace the slice
	prefixes atomic.Pointer[[]*string]
}

// A Pin is one prefix among Pins.
type Pin struct {
	pins   *Pins
	prefix *string
}

// Add pins prefix until [Unpin].
func (p *Pins) Add(prefix string) Pin {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.prefixes.Store(new(append(slices.Clone(p.list()), &prefix)))
	return Pin{p, &prefix}
}

// Covers reports whether key starts with a pinned prefix.
func (p *Pins) Covers(key string) bool {
	return slices.ContainsFunc(p.list(), func(prefix *string) bool { return strings.HasPrefix(key, *prefix) })
}

func (p *Pins) list() []*string {
	if list := p.prefixes.Load(); list != nil {
		return *list
	}
	return nil
}

// Unpin removes a Pin, if it is still there. It also takes a *redisbatch.Tracker,
// which embeds its Pin. So package cache, which asks for primaries itself, can
// leave the Client's other reads alone.
func Unpin(p interface{ remove() }) { p.remove() }

func (p Pin) remove() {
	p.pins.mu.Lock()
	defer p.pins.mu.Unlock()
	p.pins.prefixes.Store(new(slices.DeleteFunc(slices.Clone(p.pins.list()), func(other *string) bool { return other == p.prefix })))
}
