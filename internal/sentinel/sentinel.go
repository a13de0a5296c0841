// Package sentinel keeps a table pointed at the primary that Redis Sentinel names.
//
// After a planned failover the old primary accepts writes for some seconds, and then
// drops them. Only Sentinel knows better, so each one is listened to for as long as
// the table is open. Where they disagree, the table's ballot decides.
package sentinel

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch/internal/direct"
	"github.com/redisbatch/redisbatch/internal/target"
	"github.com/redisbatch/redisbatch/internal/topology"
)

const (
	// interval is how often a Sentinel is asked, in case a notice was lost, and
	// how soon one that failed is tried again.
	interval = time.Second

	// replyTimeout is how long a Sentinel may take to answer.
	replyTimeout = 5 * interval

	// standInTime is how long another Sentinel is used in place of one that failed.
	standInTime = 30 * interval

	// Writes are fenced for up to fenceTime while a replica is promoted, which as a rule
	// takes a tenth of a second. Meanwhile it is asked for its role every roleInterval.
	fenceTime    = 3 * interval / 2
	roleInterval = interval / 50
)

var errFailover = errors.New("not sent, because Sentinel is promoting a replica")

// A Source is a [topology.Source] whose layout comes from Sentinel.
type Source struct {
	*direct.Source // carries the pipelines, and ends the watching when it is closed

	sentinels *direct.Dialer
	seeds     []string
	name      string
	replicas  bool // reads go to them
	start     sync.Once
	news      chan struct{} // says that answers has changed; of capacity 1

	mu      sync.Mutex
	answers map[string]answer // the latest, by the seed that gave it or was stood in for
}

// An answer is what a Sentinel has said, or why it has not.
type answer struct {
	topology.Answer
	chosen string   // the replica that it is promoting, or ""
	others []string // every other Sentinel that it lists, sorted
}

// New returns a Source that reaches the servers through nodes. It does no I/O before
// the first call of Layout.
func New(nodes *direct.Source, to target.Target, replicas bool) *Source {
	return &Source{
		Source: nodes, sentinels: nodes.SentinelDialer(to.Sentinels), name: to.MasterName, replicas: replicas,
		seeds: slices.Compact(slices.Sorted(slices.Values(to.Sentinels.Addrs))),
		news:  make(chan struct{}, 1), answers: map[string]answer{},
	}
}

// Layout implements [topology.Source]. It gives the first layout, and starts the watching
// that applies every later one: the table of a single server asks for none.
func (s *Source) Layout(ctx context.Context, t *topology.Table) (topology.Layout, error) {
	s.start.Do(func() {
		for _, seed := range s.seeds {
			go (&watcher{Source: s, seed: seed}).run()
		}
	})
	var late <-chan time.Time
	for patient := true; ; {
		answers, _, pending := s.collect("")
		heard := slices.ContainsFunc(answers, func(a topology.Answer) bool { return a.Err == nil })
		if late == nil && heard {
			late = time.After(topology.SeedPatience)
		}
		if !patient {
			pending = 0
		}
		layout, err := t.Decide(ctx, s.seeds, answers, pending)
		if err == nil {
			go s.steer(t, layout)
		}
		if err == nil || pending == 0 {
			return layout, err
		}
		select {
		case <-s.news:
		case <-late:
			patient = false
		case <-ctx.Done():
			return layout, context.Cause(ctx)
		}
	}
}

// steer applies the news to t, which is about to get its first layout.
//
// Sentinel names a replica up to a second after it has promoted it, and the writes that the
// old primary takes meanwhile are lost. So writes stop as soon as a replica is chosen, and
// everything moves once the replica itself says that it is the primary.
func (s *Source) steer(t *topology.Table, applied topology.Layout) {
	ctx := s.Context()
	if t.Await(ctx, time.Now()) != nil {
		return
	}
	var (
		awaited, promoted string
		awaitedSince      time.Time
	)
	for ctx.Err() == nil {
		answers, chosen, _ := s.collect(promoted)
		if layout, err := t.Decide(ctx, s.seeds, answers, 0); err == nil && !reflect.DeepEqual(layout, applied) {
			t.Apply(layout)
			applied = layout
		}
		primary := t.Owner(0)
		if !slices.Contains(slices.Collect(maps.Values(chosen)), promoted) {
			promoted = ""
		}
		if awaited != chosen[primary.Addr] {
			awaited = chosen[primary.Addr]
			awaitedSince = time.Now()
		}

		var again <-chan time.Time
		if awaited != "" && time.Since(awaitedSince) < fenceTime {
			primary.Fence(errFailover)
			again = time.After(roleInterval)
		} else {
			primary.Fence(nil)
		}
		if awaited != promoted && awaited != "" {
			if role, _ := t.Node(awaited).CheckRole(ctx, interval/4); role == topology.Primary {
				promoted = awaited
				continue
			}
		}
		select {
		case <-s.news:
		case <-again:
		case <-ctx.Done():
		}
	}
}

func (s *Source) record(seed string, a answer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.answers[seed] = a
	select {
	case s.news <- struct{}{}:
	default:
	}
}

// collect returns one answer of each Sentinel, the replica that is chosen to succeed each
// primary, and how many seeds have yet to answer or fail. A Sentinel that has chosen
// promoted is taken to name it already.
func (s *Source) collect(promoted string) (answers []topology.Answer, chosen map[string]string, pending int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	chosen = map[string]string{}
	for _, seed := range s.seeds {
		a, ok := s.answers[seed]
		counted := slices.ContainsFunc(answers, func(other topology.Answer) bool { return other.Addr == a.Addr })
		if !ok || counted || (a.Addr != seed && s.isFromSeed(a)) {
			continue
		}
		if a.chosen != "" {
			chosen[a.Layout.Ranges[0].Nodes[0].Addr] = a.chosen
			if a.chosen == promoted {
				a.Layout.Ranges = slices.Clone(a.Layout.Ranges)
				a.Layout.Ranges[0].Nodes = []topology.Endpoint{{Addr: promoted, ID: promoted}}
				a.Layout.Epoch++
			}
		}
		answers = append(answers, a.Answer)
	}
	return answers, chosen, len(s.seeds) - len(s.answers)
}

// isFromSeed reports whether a, the answer of a stand-in, is from a Sentinel that also answers as
// a seed, under another name. Each Sentinel lists all but itself, so its list tells it from the others.
func (s *Source) isFromSeed(a answer) bool {
	return slices.ContainsFunc(s.seeds, func(seed string) bool {
		own := s.answers[seed]
		return own.Addr == seed && own.Err == nil && slices.Equal(own.others, a.others)
	})
}
