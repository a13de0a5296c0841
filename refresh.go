package redisbatch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// refreshInterval is the least time between two requests for the layout.
const refreshInterval = 200 * time.Millisecond

// refresher is the state of a topology's background work. It runs only when
// asked, or while a doubted primary holds a pipeline, and never on a caller's
// goroutine, since go-redis cannot be interrupted.
type refresher struct {
	censusDue atomic.Pointer[time.Time]
	askedAt   time.Time // used by the refreshing goroutine only

	// Guarded by topology.mu.
	running, wanted *refresh
	census          chan struct{} // closed when the running census ends; nil if there is none
}

// A refresh is one update of the table. Its fields are set when done is closed.
type refresh struct {
	done   chan struct{}
	layout []redis.ClusterSlot // as a node told it, if one did
	err    error
}

func (r *refresh) wait(ctx context.Context) error {
	select {
	case <-r.done:
		return r.err
	case <-ctx.Done():
		return contextError(ctx)
	}
}

// await returns once the table has been loaded, and has an old one refreshed.
func (t *topology) await(ctx context.Context) error {
	if !t.loaded.Load() {
		if err := t.refreshSoon().wait(ctx); !t.loaded.Load() {
			return fmt.Errorf("redisbatch: loading the cluster's slots: %w", err)
		}
	}
	if due := t.censusDue.Load(); due != nil && time.Until(*due) < 0 && t.censusDue.CompareAndSwap(due, nil) {
		t.startCensus()
		t.refreshSoon()
	}
	return nil
}

// refreshSoon returns a refresh that has yet to start, or else the first load.
// For a single server it does nothing.
func (t *topology) refreshSoon() *refresh {
	if t.cluster == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.running == nil:
		t.running = &refresh{done: make(chan struct{})}
		go t.keepRefreshing(t.running)
		return t.running
	case !t.loaded.Load():
		return t.running
	case t.wanted == nil:
		t.wanted = &refresh{done: make(chan struct{})}
	}
	return t.wanted
}

func (t *topology) keepRefreshing(r *refresh) {
	for r != nil {
		time.Sleep(refreshInterval - time.Since(t.askedAt))
		if t.loaded.Load() {
			r.layout, r.err = t.update()
		} else {
			r.err = t.load()
		}
		if slices.ContainsFunc(t.primaries(), func(n *node) bool { return n.doubtedAt.Load() != nil && n.busy() }) && t.loaded.Load() {
			t.refreshSoon()
		}
		t.mu.Lock()
		close(r.done)
		r, t.running, t.wanted = t.wanted, t.wanted, nil
		t.mu.Unlock()
	}
}

// load fills the table from go-redis's, which takes no I/O if that is loaded.
func (t *topology) load() error {
	if err := t.copyOwners(0, NumSlots-1); err != nil {
		return err
	}
	t.startCensus()
	if t.opts.ReadFromReplicas {
		_, _ = t.update() // if it fails, reads go to the primaries
	}
	t.loaded.Store(true)
	return nil
}

// update asks for the layout and puts it in the table. Where it names a node
// that has no client, or if no node tells it, go-redis's table stands in.
func (t *topology) update() ([]redis.ClusterSlot, error) {
	layout, err := t.askLayout()
	t.askedAt = time.Now()
	if err != nil {
		t.awaitCensus()
		return nil, errors.Join(err, t.copyOwners(0, NumSlots-1))
	}
	searched := false
	reachable := func(addr string) *node {
		n := t.node(addr)
		if n.client.Load() == nil && !searched {
			t.awaitCensus()
			searched = true
		}
		if n.client.Load() == nil {
			return nil
		}
		return n
	}
	for _, stretch := range layout {
		primary := reachable(stretch.Nodes[0].Addr)
		if primary == nil {
			_ = t.copyOwners(stretch.Start, stretch.End) // if it fails, the old owners stay
			continue
		}
		for slot := stretch.Start; slot <= stretch.End; slot++ {
			t.owners[slot].Store(primary)
		}
		if t.opts.ReadFromReplicas {
			var replicas []*node
			for _, listed := range stretch.Nodes[1:] {
				if replica := reachable(listed.Addr); replica != nil {
					replicas = append(replicas, replica)
				}
			}
			primary.replicas.Store(&replicas)
		}
	}
	return layout, nil
}
