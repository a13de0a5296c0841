// Package sentinel keeps a table pointed at the primary that Redis Sentinel names.
//
// After a planned failover the old primary accepts writes for some seconds, and then
// drops them. Only Sentinel knows better, so each one is listened to for as long as
// the table is open. Where they disagree, the highest configuration epoch is right.
package sentinel

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/topology"
)

const (
	// interval is how often a Sentinel is asked, in case a notice was lost, and
	// how soon one that failed is tried again.
	interval = time.Second

	// The first layout waits so long for the Sentinels that have yet to answer.
	firstPatience = interval / 10

	// validity is how long an answer counts, and how long one may take. Sentinels
	// tell each other of a failover every two seconds.
	validity = 5 * interval

	// standInTime is how long another Sentinel is used in place of one that failed.
	standInTime = 30 * interval
)

// A Source is a [topology.Source] whose layout comes from Sentinel.
type Source struct {
	topology.Source // carries the pipelines

	ctx      context.Context // ends the watching
	opts     *redis.FailoverOptions
	replicas bool // the layout lists them
	start    sync.Once
	news     chan struct{} // says that reports has changed; of capacity 1

	mu      sync.Mutex
	reports []report // by the index in opts.SentinelAddrs
}

// A report is a Sentinel's latest answer, and its latest failure if that came later.
type report struct {
	nodes []topology.Endpoint // the primary, then its replicas; nil before the first answer
	epoch uint64
	at    time.Time
	err   error
}

// New returns a Source that reaches the servers through nodes. It does no I/O before
// the first call of Layout, and none after ctx has ended. It keeps opts.
func New(ctx context.Context, nodes topology.Source, opts *redis.FailoverOptions, replicas bool) *Source {
	opts.TLSConfig = opts.TLSConfig.Clone()
	return &Source{
		Source: nodes, ctx: ctx, opts: opts, replicas: replicas,
		news: make(chan struct{}, 1), reports: make([]report, len(opts.SentinelAddrs)),
	}
}

// Layout implements [topology.Source]. Its first call starts the watching, which
// gives t every later layout.
func (s *Source) Layout(ctx context.Context, t *topology.Table) (topology.Layout, error) {
	s.start.Do(func() {
		for i, addr := range s.opts.SentinelAddrs {
			w := &watcher{opts: s.opts, replicas: s.replicas, tell: func(r report) { s.record(i, r) }}
			go w.run(s.ctx, addr)
		}
		go s.steer(t)
	})
	for start := time.Now(); sleep(ctx, time.Millisecond); {
		layout, everyone, err := s.choose()
		if everyone || err == nil && time.Since(start) > firstPatience {
			return layout, err
		}
	}
	return topology.Layout{}, context.Cause(ctx)
}

// steer applies the news to t. It is the only one that does once t is loaded, since
// the table of a single server is never refreshed.
func (s *Source) steer(t *topology.Table) {
	var applied topology.Layout
	for {
		select {
		case <-s.news:
		case <-s.ctx.Done():
			return
		}
		if t.Await(s.ctx, time.Now()) != nil {
			continue
		}
		if layout, _, err := s.choose(); err == nil && !reflect.DeepEqual(layout, applied) {
			t.Apply(layout)
			applied = layout
		}
	}
}

func (s *Source) record(i int, r report) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.err != nil {
		s.reports[i].err = r.err
	} else {
		s.reports[i] = r
	}
	select {
	case s.news <- struct{}{}:
	default:
	}
}

// choose returns the layout of the best valid answer, or else every Sentinel's
// failure. everyone says that each has answered or failed.
func (s *Source) choose() (layout topology.Layout, everyone bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var best report
	var failures []error
	everyone = true
	for _, r := range s.reports {
		everyone = everyone && (r.nodes != nil || r.err != nil)
		failures = append(failures, r.err)
		if r.nodes != nil && time.Since(r.at) < validity && (best.nodes == nil || r.epoch > best.epoch) {
			best = r
		}
	}
	if best.nodes == nil {
		return layout, everyone, cmp.Or(errors.Join(failures...), topology.ErrNoLayout)
	}
	layout = topology.SingleLayout("")
	layout.Ranges[0].Nodes = best.nodes
	return layout, everyone, nil
}

// sleep reports whether d has passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
