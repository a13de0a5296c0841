package topology

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/lane"
)

const (
	// refreshInterval is the least time between two refreshes.
	refreshInterval = 200 * time.Millisecond

	// silenceInterval is the same for those that a silent node causes. A failover
	// takes seconds, and a stall that is shorter than this costs one request.
	silenceInterval = 2 * refreshInterval

	// A refresh is abandoned after refreshTimeout, so that it starts over with
	// what has been learnt meanwhile.
	refreshTimeout = 10 * refreshInterval

	// seedPatience is how long the first layout waits for seeds that could outvote it.
	seedPatience = refreshTimeout / 2

	// maxAge bounds how out of date the table's picture of the cluster may be, where
	// no redirect would correct it: which replicas there are and which of them follow
	// their primaries, and whether a silent cluster still exists.
	maxAge    = 5 * time.Second
	goneAfter = maxAge

	// loadTimeout is for the first load, which has nothing to fall back on.
	loadTimeout = 3 * maxAge

	// forgetAfter is how long a node is kept after the last mention of it.
	forgetAfter = time.Minute
)

var errRefreshTimeout = fmt.Errorf("%w: %w", ErrNoLayout, os.ErrDeadlineExceeded)

// A refresher updates a table on a goroutine of its own, and only when asked.
type refresher struct {
	table  *Table
	ctx    context.Context // ends when the table is closed
	cancel context.CancelCauseFunc
	due    atomic.Pointer[time.Time] // when the table is old; nil while a refresh is on its way

	askedAt time.Time // used by the refreshing goroutine only

	mu              sync.Mutex
	running, wanted *refresh
	silenceAt       time.Time // when a silent node last counted
}

// A refresh is one update of the table. Its fields are set when done is closed.
type refresh struct {
	done   chan struct{}
	layout Layout
	err    error
}

func (r *refresh) wait(ctx context.Context) (Layout, error) {
	select {
	case <-r.done:
		return r.layout, r.err
	case <-ctx.Done():
		return Layout{}, ctx.Err()
	}
}

func (r *refresher) init(t *Table) {
	r.table = t
	r.ctx, r.cancel = context.WithCancelCause(context.Background())
}

func (r *refresher) soonIfDue(now time.Time) {
	if due := r.due.Load(); due != nil && now.After(*due) && r.due.CompareAndSwap(due, nil) {
		r.table.RefreshSoon()
	}
}

// afterSilence has the table refreshed, since the other nodes may know of a successor
// to a silent one. If that would take a dial, it waits for the silence to last.
func (r *refresher) afterSilence() {
	r.mu.Lock()
	since := time.Since(r.silenceAt)
	if since >= silenceInterval {
		r.silenceAt = time.Now()
	}
	r.mu.Unlock()
	if t := r.table; since >= silenceInterval && (since < 2*silenceInterval ||
		slices.ContainsFunc(t.allNodes(), func(n *Node) bool { return !n.Suspect() && t.connected(n) })) {
		t.RefreshSoon()
	}
}

// firstLoad returns the refresh that will load the table, or nil if it is loaded.
func (r *refresher) firstLoad() *refresh {
	if !r.table.Loaded() {
		if load := r.soon(); !r.table.Loaded() {
			return load
		}
	}
	return nil
}

// soon returns a refresh that has yet to start, or else the first load.
func (r *refresher) soon() *refresh {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.running == nil:
		r.running = &refresh{done: make(chan struct{})}
		go r.run(r.running)
		return r.running
	case !r.table.Loaded():
		return r.running
	case r.wanted == nil:
		r.wanted = &refresh{done: make(chan struct{})}
	}
	return r.wanted
}

func (r *refresher) run(current *refresh) {
	current.err = lane.ErrPanic // it stands if the user's code ends this goroutine
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		close(current.done)
		r.running, r.wanted = r.wanted, nil
		if r.running != nil {
			go r.run(r.running)
		}
	}()
	if wait := refreshInterval - time.Since(r.askedAt); wait > 0 {
		select {
		case <-time.After(wait):
		case <-r.ctx.Done():
		}
	}
	current.layout, current.err = r.update()
}

func (r *refresher) update() (layout Layout, err error) {
	if r.ctx.Err() != nil {
		return layout, context.Cause(r.ctx)
	}
	t := r.table
	timeout, age := loadTimeout, max(t.cfg.ReloadInterval, refreshInterval)
	if t.Loaded() {
		timeout = refreshTimeout
		defer func() { r.askedAt = time.Now() }()
	}
	if t.cfg.Replicas {
		age = min(age, maxAge)
	}
	ctx, cancel := context.WithTimeoutCause(r.ctx, timeout, errRefreshTimeout)
	defer cancel()
	err = lane.Protect(func() (err error) {
		layout, err = t.source.Layout(ctx, t)
		return err
	})
	if err == nil {
		t.Apply(layout)
	}
	due := time.Now().Add(age)
	r.due.Store(&due)
	return layout, err
}
