package cache

import (
	"bytes"
	"context"
	"slices"
	"time"

	"github.com/redisbatch/redisbatch"
)

// A flight leases some misses, loads them and fills them. It runs on a goroutine
// of its own and outlives its caller, whose leaving must not strand the calls
// that wait on its lease.
//
// Its rows are stored or shared only for keys whose lease was acknowledged
// before Load began. A lease that lands later may land after an Invalidate, and
// would then vouch for a row that was read before it.
type flight[K comparable, V any] struct {
	*Cache[K, V]
	lease   []byte
	refresh bool // its caller wants errors back, not absorbed

	// Constant once loaded is closed.
	loaded   chan struct{}
	misses   []miss[K]
	detached bool // Load did not depend on the caller's context
	loadResult[K, V]
	shared map[string][]byte // by name: what to store for each key that has an answer and may be stored

	// Constant once stored is closed.
	stored   chan struct{}
	unstored KeyErrors[K] // kept only for a refresh
}

// launch starts a flight, which takes misses over.
func (c *Cache[K, V]) launch(ctx context.Context, misses []miss[K]) *flight[K, V] {
	f := &flight[K, V]{
		Cache: c, lease: newLease(), refresh: misses[0].state == stateRefresh, misses: misses,
		loaded: make(chan struct{}), stored: make(chan struct{}),
	}
	c.mu.Lock()
	c.flights[string(f.lease)] = f
	c.mu.Unlock()
	go f.run(ctx)
	return f
}

func (c *Cache[K, V]) flightOf(lease []byte) *flight[K, V] {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.flights[string(lease)]
}

func (f *flight[K, V]) run(callerCtx context.Context) {
	ctx := context.WithoutCancel(callerCtx)
	if !f.cfg.NoLeases {
		f.takeLeases(ctx, f.cfg.stepTimeout(callerCtx))
		f.findOtherTypes(ctx, f.cfg.stepTimeout(callerCtx))
	}
	if f.detached = slices.ContainsFunc(f.misses, func(m miss[K]) bool { return m.state == stateLeased }); f.detached {
		f.load(ctx)
	} else {
		f.load(callerCtx) // nobody else can be waiting
	}
	close(f.loaded)

	f.fill(ctx)
	f.mu.Lock()
	delete(f.flights, string(f.lease))
	f.mu.Unlock()
	close(f.stored)
}

// each runs, in one step, the ops that opFor gives for some of the misses, and
// hands their results to settle.
func (f *flight[K, V]) each(ctx context.Context, timeout time.Duration,
	opFor func(m *miss[K]) (op redisbatch.Op, ok bool), settle func(m *miss[K], result redisbatch.Result),
) {
	misses, ops := make([]*miss[K], 0, len(f.misses)), make([]redisbatch.Op, 0, len(f.misses))
	for i := range f.misses {
		if op, ok := opFor(&f.misses[i]); ok {
			misses, ops = append(misses, &f.misses[i]), append(ops, op)
		}
	}
	results, err := f.do(ctx, timeout, ops)
	for i, result := range results {
		f.noteUnstored(misses[i].key, result.Err)
		settle(misses[i], result)
	}
	if !f.refresh {
		f.absorb(ctx, err)
	}
}

func (f *flight[K, V]) noteUnstored(key K, err error) {
	if f.refresh && err != nil && f.unstored[key] == nil {
		f.unstored.add(key, err)
	}
}

func (f *flight[K, V]) takeLeases(ctx context.Context, timeout time.Duration) {
	ttl := f.cfg.leaseTTL()
	f.each(ctx, timeout, func(m *miss[K]) (redisbatch.Op, bool) {
		switch m.state {
		case stateUnusable:
			return redisbatch.PutIfEqual(m.name, m.found, f.lease, ttl), true
		case stateRefresh:
			return redisbatch.Put(m.name, f.lease, ttl), true
		}
		return redisbatch.PutIfAbsent(m.name, f.lease, ttl), m.state == stateMissing
	}, func(m *miss[K], result redisbatch.Result) {
		switch result.Status {
		case redisbatch.OK:
			m.state = stateLeased
		case redisbatch.Unknown:
			m.state = stateUncertain
		case redisbatch.Failed:
			m.state = stateBypass
		default:
			m.state = stateForeign
		}
	})
}

// findOtherTypes looks at the keys that read as missing and yet could not be
// leased. One that still reads as missing holds another type, and waiting for it
// would be in vain. If it was in fact leased and deleted meanwhile, a load
// without a fill is harmless.
func (f *flight[K, V]) findOtherTypes(ctx context.Context, timeout time.Duration) {
	f.each(ctx, timeout, func(m *miss[K]) (redisbatch.Op, bool) {
		return redisbatch.Get(m.name), m.state == stateForeign && m.found == nil
	}, func(m *miss[K], result redisbatch.Result) {
		if result.Status != redisbatch.OK {
			m.state = stateBypass
		}
	})
}

// load calls Load, and encodes what is to be stored.
func (f *flight[K, V]) load(ctx context.Context) {
	keys := make([]K, 0, len(f.misses))
	for _, m := range f.misses {
		if m.storable() || !f.refresh && m.state != stateForeign {
			keys = append(keys, m.key)
		}
	}
	if len(keys) == 0 {
		return
	}
	f.counters.loads.Add(1)
	f.counters.loadedKeys.Add(uint64(len(keys)))
	if f.loadResult = f.callLoad(ctx, keys); f.err != nil {
		f.counters.loadErrors.Add(1)
	}

	f.shared = make(map[string][]byte, len(keys))
	for _, m := range f.misses {
		row, found := f.rows[m.key]
		switch {
		case !m.storable():
		case found:
			stored, err := protect(func() ([]byte, error) { return f.encode(row) })
			if f.noteUnstored(m.key, err); err == nil {
				f.shared[m.name] = bytes.Clone(stored) // the caller may change a row that the codec did not copy
			} else if !f.refresh {
				f.absorb(ctx, err)
			}
		case f.err == nil:
			f.shared[m.name] = []byte(absenceMarker)
		default:
			f.noteUnstored(m.key, f.err)
		}
	}
}

// fill stores the answers, and gives up every lease that has none.
func (f *flight[K, V]) fill(ctx context.Context) {
	f.each(ctx, f.cfg.stepTimeout(ctx), func(m *miss[K]) (redisbatch.Op, bool) {
		stored, answered := f.shared[m.name]
		ttl := f.cfg.valueTTL()
		if string(stored) == absenceMarker {
			ttl = f.cfg.absenceTTL()
		}
		keep := answered && ttl > 0
		switch {
		case m.state == stateLeased && keep:
			return redisbatch.PutIfEqual(m.name, f.lease, stored, ttl), true
		case m.state == stateLeased || m.state == stateUncertain:
			return redisbatch.DeleteIfEqual(m.name, f.lease), true
		// The rest is without leases.
		case m.state == stateMissing:
			return redisbatch.PutIfAbsent(m.name, stored, ttl), keep
		case keep:
			return redisbatch.Put(m.name, stored, ttl), true
		}
		return redisbatch.Delete(m.name), answered
	}, func(m *miss[K], result redisbatch.Result) {
		if _, answered := f.shared[m.name]; answered && m.state == stateLeased && result.Status != redisbatch.OK && result.Err == nil {
			f.counters.rejectedFills.Add(1)
		}
	})
}
