package cache

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/deepcopy"
	"github.com/redisbatch/redisbatch/internal/track"
)

// entryOverhead is what an entry takes beside its name and bytes: otter's node,
// and its share of otter's table and frequency sketch.
const entryOverhead = 200

var errPrefix = errors.New("cache: Config.Local.Prefix matches none of the names that Key has given, so they are not kept in memory")

// A local is the tier in the process's memory. It keeps a value decoded if it can be
// copied exactly. Any other it keeps as Redis held it, to be decoded for each caller.
//
// A notice of a change can overtake the reply to a read. So a read marks its
// names first, a change removes the mark, and the reply is kept only if its mark
// is still there.
type local[V any] struct {
	cfg     LocalConfig
	codec   Codec[V]
	copier  *deepcopy.Copier[V] // nil if values are not kept decoded
	tracker *redisbatch.Tracker
	entries *otter.Cache[string, *localEntry[V]]
	report  func(context.Context, error)

	prefixChecked atomic.Bool

	mu    sync.Mutex // makes checking a mark and storing the entry one step
	marks map[string]*mark
}

type localEntry[V any] struct {
	stored  []byte // without the payload if that has been decoded
	value   V
	decoded bool
	weight  uint32
	watch   redisbatch.Watch
	expires time.Time
}

// A mark is shared by the reads of a name that no change has come between.
type mark struct{ reads int }

// A ticket lets the reply for one name of a read be kept, if it has a mark.
type ticket struct {
	name  string
	mark  *mark
	watch redisbatch.Watch
	began time.Time
	pttl  int // the index of the result that has the key's TTL
}

func newLocal[V any](client *redisbatch.Client, cfg LocalConfig, codec Codec[V], report func(context.Context, error)) (*local[V], error) {
	l := &local[V]{cfg: cfg, codec: codec, copier: deepcopy.New[V](isJSON(codec)), report: report, marks: map[string]*mark{}}
	var err error
	l.entries, err = otter.New(&otter.Options[string, *localEntry[V]]{
		MaximumWeight: uint64(cfg.MaxBytes),
		Weigher:       func(_ string, e *localEntry[V]) uint32 { return e.weight },
		Logger:        &otter.NoopLogger{},
	})
	if err != nil {
		return nil, err
	}
	l.tracker, err = client.Track(redisbatch.TrackOptions{
		Prefix: cfg.Prefix, OnChange: l.forget,
		OnError: func(err error) { report(context.Background(), fmt.Errorf("cache: Local: %w", err)) },
	})
	if err != nil {
		return nil, err
	}
	track.Unpin(l.tracker)
	return l, nil
}

// get returns an entry that the caller must not change, or nil.
func (l *local[V]) get(name string, now time.Time) *localEntry[V] {
	e, ok := l.entries.GetIfPresent(name)
	if ok && (!now.Before(e.expires) || !e.watch.Valid(now)) {
		l.entries.Invalidate(name) // If a newer one has just taken its place, that only costs a read.
		return nil
	}
	return e
}

// begin marks those of the names in gets that can be kept, and has gets read
// their TTLs too: Redis reports an expiry only when it gets round to the key.
// It returns a ticket for each name, which the caller must pass to end.
func (l *local[V]) begin(ctx context.Context, gets *step) []ticket {
	matches := func(name string) bool { return strings.HasPrefix(name, l.cfg.Prefix) }
	if !l.prefixChecked.Swap(true) && !slices.ContainsFunc(gets.names, matches) {
		l.report(ctx, errPrefix)
	}
	now := time.Now()
	tickets := make([]ticket, len(gets.names))
	gets.ops = make([]redisbatch.Op, len(gets.names), 2*len(gets.names))
	for i, name := range gets.names {
		gets.ops[i] = redisbatch.Get(name)
		if watch := l.tracker.Watch(name); watch.Valid(now) {
			tickets[i] = ticket{name: name, mark: l.mark(name), watch: watch, began: now, pttl: len(gets.ops)}
			gets.ops = append(gets.ops, redisbatch.Command("PTTL", name))
		}
	}
	return tickets
}

func (l *local[V]) mark(name string) *mark {
	l.mu.Lock()
	defer l.mu.Unlock()
	m := l.marks[name]
	if m == nil {
		m = new(mark)
		l.marks[name] = m
	}
	m.reads++
	return m
}

// keep stores value, which is among results, unless its key has changed since the read
// began. It returns the entry that it made of value, or nil.
func (l *local[V]) keep(t *ticket, value []byte, results []redisbatch.Result) *localEntry[V] {
	if t.mark == nil {
		return nil
	}
	const noExpiry = -1
	left, err := results[t.pttl].Reply.Int()
	parsed := parse(value, milli(t.began))
	if err != nil || left < noExpiry || int64(len(value)) >= l.cfg.MaxBytes || !parsed.answers() {
		return nil
	}
	life := l.cfg.MaxAge
	if left != noExpiry && left <= life.Milliseconds() {
		life = time.Duration(left) * time.Millisecond
	}
	if parsed.expires != 0 { // The key holds a lease, which outlives the answer in it.
		life = min(life, time.UnixMilli(int64(parsed.expires)).Sub(t.began))
	}
	e := &localEntry[V]{watch: t.watch, expires: t.began.Add(life)}
	size := len(value)
	if l.copier != nil && parsed.kind == entryValue {
		// The codec may keep the bytes, so a copy frees the rest of the reply's allocation.
		if e.value, err = l.codec.Unmarshal(bytes.Clone(parsed.payload)); err != nil {
			return nil // The read meets the same error, and reports it.
		}
		e.decoded = true
		size = max(size, l.copier.Size(&e.value))
		value = value[:len(value)-len(parsed.payload)]
	}
	e.stored = append([]byte(nil), value...)
	size = max(size, cap(e.stored))
	e.weight = uint32(min(uint64(len(t.name)+size+int(reflect.TypeFor[V]().Size())+entryOverhead), math.MaxUint32))

	l.mu.Lock()
	defer l.mu.Unlock()
	if l.marks[t.name] == t.mark {
		l.entries.Set(strings.Clone(t.name), e)
	}
	return e
}

// end removes the marks of a read.
func (l *local[V]) end(tickets []ticket) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range tickets {
		if t := &tickets[i]; t.mark != nil {
			t.mark.reads--
			if t.mark.reads == 0 && l.marks[t.name] == t.mark {
				delete(l.marks, t.name)
			}
		}
	}
}

// forget is told of names that have changed, or may have.
func (l *local[V]) forget(names []string) {
	for _, name := range names {
		l.mu.Lock()
		delete(l.marks, name)
		l.entries.Invalidate(name)
		l.mu.Unlock()
	}
}

func (l *local[V]) close() {
	_ = l.tracker.Close() // It never fails.
	l.entries.InvalidateAll()
}
