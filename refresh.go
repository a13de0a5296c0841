package redisbatch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	refreshInterval = 200 * time.Millisecond // the least time between two requests for the layout
	doubtGrace      = 50 * time.Millisecond  // a node that answers this soon after a call gave up is well
	silenceLimit    = 400 * time.Millisecond // a busy node that is silent for this long is doubted
	probePatience   = 100 * time.Millisecond // before the next node is asked as well
	lastProbeWait   = 2 * time.Second        // when every node has been asked
	censusPatience  = 300 * time.Millisecond
	forgetAfter     = time.Hour // of no mention of a node
)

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

// liveRanges returns each primary's slots, as a node tells them from now on.
func (t *topology) liveRanges(ctx context.Context) ([][]SlotRange, error) {
	if t.cluster == nil {
		return [][]SlotRange{{{0, NumSlots - 1}}}, nil
	}
	if err := t.await(ctx); err != nil {
		return nil, err
	}
	r := t.refreshSoon()
	if err := r.wait(ctx); err != nil {
		return nil, fmt.Errorf("redisbatch: asking for the cluster's slots: %w", err)
	}
	ranges := map[string][]SlotRange{}
	for _, stretch := range r.layout {
		primary := stretch.Nodes[0].Addr
		ranges[primary] = append(ranges[primary], SlotRange{stretch.Start, stretch.End})
	}
	return slices.Collect(maps.Values(ranges)), nil
}

// doubt records that n has not answered. If it stays silent, the other nodes
// are asked whether it has been replaced.
func (t *topology) doubt(n *node) {
	now := time.Now()
	if n.doubtedAt.Swap(&now) != nil {
		t.refreshSoon()
		return
	}
	time.AfterFunc(doubtGrace, func() {
		if n.doubtedAt.Load() != nil {
			t.refreshSoon()
		}
	})
}

// watch doubts n if it holds a pipeline and stays silent, so that a failover is
// found also when no call has a deadline short enough to raise the doubt.
func (t *topology) watch(n *node) {
	if t.cluster == nil || n.watched.Load() || n.watched.Swap(true) {
		return
	}
	n.answered.Store(false)
	time.AfterFunc(silenceLimit, func() {
		n.watched.Store(false)
		if n.busy() {
			if !n.answered.Load() {
				t.doubt(n)
			}
			t.watch(n)
		}
	})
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

// slotKeys holds a two-byte key for each slot, since go-redis can only be asked
// about keys. The CRC maps two bytes one to one, and they cannot hold a hash tag.
var slotKeys = sync.OnceValue(func() string {
	keys := make([]byte, 2*NumSlots)
	for n := range 1 << 16 {
		key := [2]byte{byte(n >> 8), byte(n)}
		copy(keys[2*Slot(string(key[:])):], key[:])
	}
	return string(keys)
})

// copyOwners takes the owners of a range of slots from go-redis's table.
func (t *topology) copyOwners(start, end int) error {
	keys := slotKeys()
	owner := t.owners[start].Load()
	for slot := start; slot <= end; slot++ {
		client, err := t.cluster.MasterForKey(context.Background(), keys[2*slot:2*slot+2])
		if errors.Is(err, redis.ErrClusterTopologyUnhealthy) {
			continue
		}
		if err != nil {
			return err
		}
		if owner == nil || owner.client.Load() != client {
			owner = t.adopt(client)
		}
		if t.owners[slot].Load() != owner {
			t.owners[slot].Store(owner)
		}
	}
	return nil
}

func (t *topology) primaries() []*node {
	var primaries []*node
	var last *node
	for slot := range t.owners {
		if owner := t.owners[slot].Load(); owner != nil && owner != last {
			if last = owner; !slices.Contains(primaries, owner) {
				primaries = append(primaries, owner)
			}
		}
	}
	return primaries
}

// informants returns the nodes to ask for the layout, in order: the trusted
// before the doubted, primaries before others, and otherwise at random.
func (t *topology) informants() []*node {
	t.mu.Lock()
	nodes := slices.Collect(maps.Values(t.nodes))
	t.mu.Unlock()
	rand.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })

	primaries := t.primaries()
	var first, second, last []*node
	for _, n := range nodes {
		switch {
		case n.doubtedAt.Load() != nil:
			last = append(last, n)
		case slices.Contains(primaries, n):
			first = append(first, n)
		default:
			second = append(second, n)
		}
	}
	return slices.Concat(first, second, last)
}

var errNoLayout = errors.New("redisbatch: no node has told the layout of the slots")

// askLayout returns the first answer to CLUSTER SLOTS. A silent node delays it
// only briefly, and is not asked again until it has answered or timed out.
func (t *topology) askLayout() ([]redis.ClusterSlot, error) {
	if t.customLayout != nil {
		t.awaitCensus() // go-redis's table rules, so it must be reloaded too
		layout, err := t.customLayout(context.Background())
		if err != nil {
			return nil, err
		}
		return checkLayout(layout)
	}
	informants := t.informants()
	answers := make(chan refresh, len(informants))
	last, pending := refresh{err: errNoLayout}, 0
	answered := func(patience time.Duration) bool {
		select {
		case last = <-answers:
			pending--
			return true
		case <-time.After(patience):
			return false
		}
	}
	for _, n := range informants {
		client := n.client.Load()
		if client == nil || !n.probed.CompareAndSwap(false, true) {
			continue
		}
		pending++
		go func() {
			layout, err := probe(n, client)
			n.probed.Store(false)
			answers <- refresh{layout: layout, err: err}
		}()
		if answered(probePatience) && last.err == nil {
			break
		}
	}
	for last.err != nil && pending > 0 && answered(lastProbeWait) {
		continue
	}
	return last.layout, last.err
}

func probe(n *node, client *redis.Client) ([]redis.ClusterSlot, error) {
	layout, err := client.ClusterSlots(context.Background()).Result()
	if err != nil {
		return nil, &NodeError{n.addr, err}
	}
	for _, stretch := range layout {
		for i := range stretch.Nodes {
			stretch.Nodes[i].Addr = resolveAddr(stretch.Nodes[i].Addr, n)
		}
	}
	return checkLayout(layout)
}

func checkLayout(layout []redis.ClusterSlot) ([]redis.ClusterSlot, error) {
	if len(layout) == 0 || slices.ContainsFunc(layout, func(s redis.ClusterSlot) bool {
		return s.Start < 0 || s.End >= NumSlots || len(s.Nodes) == 0
	}) {
		return nil, errNoLayout
	}
	return layout, nil
}

// startCensus has go-redis reload its own table and show the client of every
// healthy node. That is done ahead of need, because the reload can hang on a
// frozen node just when its replica's client is wanted.
func (t *topology) startCensus() <-chan struct{} {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.census == nil {
		t.census = make(chan struct{})
		go t.takeCensus()
	}
	return t.census
}

func (t *topology) awaitCensus() {
	select {
	case <-t.startCensus():
	case <-time.After(censusPatience):
	}
}

func (t *topology) takeCensus() {
	err := t.cluster.ForEachShard(context.Background(), func(_ context.Context, client *redis.Client) error {
		t.adopt(client)
		return nil
	})
	due := time.Now().Add(max(t.cluster.Options().ClusterStateReloadInterval, refreshInterval))
	t.censusDue.Store(&due)

	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil {
		maps.DeleteFunc(t.nodes, func(_ string, n *node) bool { return time.Since(n.seenAt) > forgetAfter })
	}
	close(t.census)
	t.census = nil
}
