package cache

import (
	"bytes"
	"context"
	"crypto/rand"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch"
)

const (
	defaultMaxOrphans = 100

	// linger is how long a row that Redis could not take is kept for calls that
	// began before its load, and are still waiting for Redis to fail.
	linger = maxSilence

	// closeTimeout is how long Close lets jobs take to give up their leases.
	closeTimeout = maxSilence

	// The pause before a poll doubles from firstPause to lastPause.
	firstPause = 2 * time.Millisecond
	lastPause  = 50 * time.Millisecond
)

// A table holds the loads and polls that one Cache has under way. Hits never
// take its lock, and no func of the user's runs under it.
type table[K comparable, V any] struct {
	// clock orders calls and loads. A flight advances it just before Load, and a
	// call reads it first of all.
	clock atomic.Uint64

	issuer    [tokenSize / 2]byte // random; every token of this Cache starts with it
	turns     chan struct{}       // a semaphore; nil without MaxConcurrentLoads
	releasing atomic.Int32        // flights that are still trying to give up their leases
	closing   chan struct{}       // closed by Close, with mu held

	mu         sync.Mutex
	jobs       map[*job]bool          // those whose goroutines are running
	loads      map[string]*load[K, V] // by name, the latest of a list; nil when there are none
	listed     int                    // the loads in those lists
	polls      map[string]*poll       // by name; those not yet sent
	orphans    int                    // flights that go on with no waiter
	maxOrphans int
}

func newTable[K comparable, V any](maxLoads int) *table[K, V] {
	t := &table[K, V]{closing: make(chan struct{}), jobs: map[*job]bool{}, polls: map[string]*poll{}, maxOrphans: defaultMaxOrphans}
	_, _ = rand.Read(t.issuer[:]) // it never fails
	if maxLoads > 0 {
		t.turns, t.maxOrphans = make(chan struct{}, maxLoads), math.MaxInt
	}
	return t
}

func (t *table[K, V]) newToken() (tok token) {
	_, _ = rand.Read(tok[copy(tok[:], t.issuer[:]):])
	return tok
}

// issued reports whether tok is from this Cache.
func (t *table[K, V]) issued(tok token) bool { return bytes.HasPrefix(tok[:], t.issuer[:]) }

func (t *table[K, V]) closed() bool {
	select {
	case <-t.closing:
		return true
	default:
		return false
	}
}

// launch runs j on a goroutine that close can wait for. t is locked.
func (t *table[K, V]) launch(j *job, run func()) {
	if t.jobs[j] = true; !t.closed() {
		j.closing = t.closing
	}
	go func() {
		run()
		j.kill()
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.jobs, j)
		close(j.ended)
	}()
}

// close cancels every job and waits for them, but kills those that take too long.
func (t *table[K, V]) close() {
	t.mu.Lock()
	close(t.closing)
	jobs := slices.Collect(maps.Keys(t.jobs))
	t.mu.Unlock()

	endAll := func(end func(*job), limit time.Duration) {
		for _, j := range jobs {
			end(j)
		}
		ctx, cancel := context.WithTimeout(context.Background(), limit)
		defer cancel()
		for _, j := range jobs {
			await(ctx, j.ended, nil)
		}
	}
	endAll(func(j *job) { j.cancel() }, closeTimeout)
	endAll(func(j *job) { j.kill() }, loadGrace) // only the user's code can outlast this
}

// review decides whether f goes on. With no waiter left it does so only if it
// will fill keys, which other processes and later calls wait for. t is locked.
func (t *table[K, V]) review(f *flight[K, V]) {
	if f.orphan {
		f.orphan = false
		t.orphans--
	}
	if f.waiters > 0 || f.abandoned || f.phase() >= phaseLoaded {
		return
	}
	useful := f.reason == LoadRefreshAfter || f.phase() != phaseQueued && slices.ContainsFunc(f.loads, (*load[K, V]).mayLease)
	if useful && t.orphans < t.maxOrphans {
		f.orphan = true
		t.orphans++
		return
	}
	f.abandoned = true
	f.job.cancel()
}

// publish moves f to a later phase, and wakes those who wait for it.
func (t *table[K, V]) publish(f *flight[K, V], p phase) {
	t.mu.Lock()
	defer t.mu.Unlock()
	news := true
	switch p {
	case phaseLoading:
		f.began = t.clock.Add(1)
		t.remove(f, func(l *load[K, V]) bool { return l.fate == fateDropped })
		// Waiters have expected each key to be loaded, with its lease if it wanted one.
		news = slices.ContainsFunc(f.loads, func(l *load[K, V]) bool { return l.fate == fateDropped || l.wantsLease && l.hold != held })
	case phaseStored:
		t.retire(f)
	}
	f.current.Store(uint32(p))
	t.review(f)
	if news {
		f.job.notify()
	}
}

// retire forgets f's loads, at once or after they have lingered.
func (t *table[K, V]) retire(f *flight[K, V]) {
	lingers := func(l *load[K, V]) bool { return l.fate == fateBypass && !f.abandoned }
	t.remove(f, func(l *load[K, V]) bool { return !lingers(l) })
	if !slices.ContainsFunc(f.loads, lingers) {
		return
	}
	for _, l := range f.loads {
		if lingers(l) { // it replaces earlier ones, as it serves every call that they could
			t.removeFrom(l.name, func(other *load[K, V]) bool {
				return other.flight.phase() == phaseStored && other.flight.began < f.began
			})
		}
	}
	time.AfterFunc(linger, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.remove(f, lingers)
	})
}

// add lists l under its name. It is the first of at most n. t is locked.
func (t *table[K, V]) add(l *load[K, V], n int) {
	if t.loads == nil {
		t.loads = make(map[string]*load[K, V], n)
	}
	l.earlier, t.loads[l.name] = t.loads[l.name], l
	l.listed, t.listed = true, t.listed+1
}

// running returns the flights that have yet to load the key name. t is locked.
func (t *table[K, V]) running(name string) (flights []*flight[K, V]) {
	for l := t.loads[name]; l != nil; l = l.earlier {
		if l.flight.phase() < phaseLoaded {
			flights = append(flights, l.flight)
		}
	}
	return flights
}

// remove takes the loads of f that are gone off their lists.
func (t *table[K, V]) remove(f *flight[K, V], gone func(*load[K, V]) bool) {
	staying := t.listed
	for _, l := range f.loads {
		if l.listed && gone(l) {
			staying--
		}
	}
	for _, l := range f.loads {
		switch {
		case !l.listed || !gone(l):
		case staying == 0:
			l.listed, l.earlier = false, nil
		default:
			t.removeFrom(l.name, func(other *load[K, V]) bool { return other == l })
		}
	}
	if staying == 0 { // That saves a lookup for each key, and a map keeps the memory of its largest size.
		t.loads, t.listed = nil, 0
	}
}

func (t *table[K, V]) removeFrom(name string, gone func(*load[K, V]) bool) {
	latest := t.loads[name]
	for link := &latest; *link != nil; {
		if l := *link; gone(l) {
			*link, l.earlier, l.listed, t.listed = l.earlier, nil, false, t.listed-1
		} else {
			link = &l.earlier
		}
	}
	if latest != nil {
		t.loads[name] = latest
	} else {
		delete(t.loads, name)
	}
}

// A job is work on a goroutine of its own that calls wait for: a flight or a poll.
// It can outlive the call that started it, and keeps that call's context values.
type job struct {
	redisCtx context.Context // for its trips to Redis; ended by kill
	workCtx  context.Context // for its Load or its pause; ended by cancel too

	cancel context.CancelFunc // has it stop and clean up
	kill   context.CancelFunc // has it stop cleaning up

	closing <-chan struct{} // the table's; nil if the job began after Close
	ended   chan struct{}   // closed when its goroutine ends

	watchers map[*inbox]bool // the table's lock guards it
}

func newJob(ctx context.Context) *job {
	j := &job{ended: make(chan struct{}), watchers: map[*inbox]bool{}}
	j.redisCtx, j.kill = context.WithCancel(context.WithoutCancel(ctx))
	j.workCtx, j.cancel = context.WithCancel(j.redisCtx)
	return j
}

func (j *job) notify() {
	for in := range j.watchers {
		in.post(j)
	}
}

// An inbox holds the jobs that have news for one call. The table's lock guards it.
type inbox struct {
	ready []*job
	wake  chan struct{} // of capacity 1
}

func (in *inbox) post(j *job) {
	in.ready = append(in.ready, j)
	select {
	case in.wake <- struct{}{}:
	default:
	}
}

// A poll reads keys again after a pause, for every call that waits on them.
// Calls join it only before it is sent, so what it reads is never older than
// they are.
type poll struct {
	job *job

	// The table's lock guards these until the poll is sent.
	names     []string
	index     map[string]int
	pause     time.Duration // the shortest that the misses which added a name asked for
	nextPause time.Duration

	results []redisbatch.Result // constant once done
	done    atomic.Bool
}

func newPoll(ctx context.Context) *poll {
	return &poll{job: newJob(ctx), index: map[string]int{}, pause: lastPause}
}

func (p *poll) add(name string, pause time.Duration) {
	p.index[name], p.names = len(p.names), append(p.names, name)
	p.pause = min(p.pause, max(pause, firstPause))
}

// join makes all who share the poll back off like the one that has waited
// longest, so that a stream of new callers does not keep the pause short.
func (p *poll) join(pause time.Duration) {
	p.nextPause = max(p.nextPause, min(2*max(pause, firstPause), lastPause))
}

func (p *poll) result(name string) *redisbatch.Result { return &p.results[p.index[name]] }

// runPoll is the goroutine of p.
func runPoll[K comparable, V any](c *Cache[K, V], p *poll) {
	t, ctx := c.table, p.job.workCtx
	await(ctx, nil, time.After(p.pause))
	t.mu.Lock()
	for _, name := range p.names {
		delete(t.polls, name)
	}
	wanted := len(p.job.watchers) > 0
	t.mu.Unlock()
	if !wanted {
		return
	}

	results, err := c.store.runIsolated(ctx, &step{names: p.names}, 0)
	if ctx.Err() == nil {
		c.absorb(ctx, err)
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	p.results = results
	p.done.Store(true)
	p.job.notify()
}
