package topology

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/callback"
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

	// SeedPatience is how long the first layout waits for seeds that could outvote it.
	SeedPatience = refreshTimeout / 2

	// maxAge bounds how out of date the table's picture of the cluster may be, where
	// no redirect would correct it: which replicas there are and which of them follow
	// their primaries, and whether a silent cluster still exists.
	maxAge    = 5 * time.Second
	goneAfter = maxAge

	// checkInterval is how often a server is asked for its role, and a replica whether it
	// follows its primary, while calls flow.
	checkInterval = 2 * maxAge / 5

	// firstTimeout is for the first layout, which has nothing to fall back on.
	firstTimeout = 3 * maxAge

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

// ifDue has the table refreshed if it is old.
func (r *refresher) ifDue(ctx context.Context, now time.Time) {
	due := r.due.Load()
	if due == nil || !now.After(*due) {
		return
	}
	if cfg := &r.table.cfg; cfg.Unredirected && now.Sub(*due) > cfg.ReloadInterval {
		ctx, cancel := context.WithTimeout(ctx, refreshInterval)
		defer cancel()
		_, _ = r.soon(false).wait(ctx) // If it fails, the old layout is the best there is.
		r.due.CompareAndSwap(due, nil)
	} else if r.due.CompareAndSwap(due, nil) {
		r.soon(false)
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
	if since >= silenceInterval && (since < 2*silenceInterval ||
		slices.ContainsFunc(r.table.allNodes(), func(n *Node) bool { return !n.Suspect() && n.listed.Load() })) {
		r.table.RefreshSoon()
	}
}

// first returns the refresh that is to load the table, or nil if one has. A call that had
// just missed that one would otherwise start another, and wait for its turn to come.
func (r *refresher) first() *refresh {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.table.Loaded() {
		return nil
	}
	return r.current()
}

// soon returns a refresh that has yet to end. With fresh it has yet to start, unless it is for the first layout.
func (r *refresher) soon(fresh bool) *refresh {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.running == nil || !fresh || !r.table.Loaded() {
		return r.current()
	}
	if r.wanted == nil {
		r.wanted = &refresh{done: make(chan struct{})}
	}
	return r.wanted
}

// current returns the refresh that is running, and starts one if there is none. It needs r.mu held.
func (r *refresher) current() *refresh {
	if r.running == nil {
		r.running = &refresh{done: make(chan struct{})}
		r.start(r.running)
	}
	return r.running
}

func (r *refresher) start(current *refresh) {
	t := r.table
	go callback.Run(func() (err error) {
		current.layout, err = r.update()
		return err
	}, func(err error) {
		age := max(t.cfg.ReloadInterval, refreshInterval)
		if t.Single() {
			age = checkInterval
		} else if t.cfg.Replicas {
			age = min(age, maxAge)
		}
		r.due.Store(new(time.Now().Add(age)))

		r.mu.Lock()
		defer r.mu.Unlock()
		current.err = err
		close(current.done)
		r.running = r.wanted
		r.wanted = nil
		if r.running != nil {
			r.start(r.running)
		}
	})
}

func (r *refresher) update() (Layout, error) {
	select {
	case <-time.After(refreshInterval - time.Since(r.askedAt)):
	case <-r.ctx.Done():
	}
	if r.ctx.Err() != nil {
		return Layout{}, context.Cause(r.ctx)
	}
	t := r.table
	timeout := firstTimeout
	if t.Loaded() {
		timeout = refreshTimeout
		defer func() { r.askedAt = time.Now() }()
		for _, n := range t.allNodes() {
			if n.primary.Load() && n.roles.wasPrimary.Load() {
				go func() { _, _ = n.CheckRole(r.ctx, refreshTimeout) }() // Calls meet the error themselves, when they dial again.
			}
		}
		if t.Single() {
			return SingleLayout(t.owners.get(0).Addr), nil
		}
	}
	ctx, cancel := context.WithTimeoutCause(r.ctx, timeout, errRefreshTimeout)
	defer cancel()
	layout, err := t.source.Layout(ctx, t)
	if err == nil {
		t.Apply(layout)
	}
	return layout, err
}
