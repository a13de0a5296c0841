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
	"github.com/redisbatch/redisbatch/internal/track"
)

// entryOverhead is what an entry takes beside its name and bytes: otter's node,
// and its share of otter's table and frequency sketch.
const entryOverhead = 200

var errPrefix = errors.New("cache: Config.Local.Prefix matches none of the names that Key has given, so they are not kept in memory")

// A local is the tier in the process's memory. It keeps a value decoded if copies
// of it can share nothing that changes. Any other it keeps as Redis held it, to
// be decoded for each caller.
//
// A notice of a change can overtake the reply to a read. So a read marks its
// names first, a change removes the mark, and the reply is kept only if its mark
// is still there.
type local[V any] struct {
	cfg     LocalConfig
	codec   Codec[V] // nil if values are not kept decoded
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

// A fetch is one name of a read that may be kept.
type fetch struct {
	index int // in the read's step
	name  string
	mark  *mark
	watch redisbatch.Watch
}

func newLocal[V any](client *redisbatch.Client, cfg LocalConfig, codec Codec[V], report func(context.Context, error)) (*local[V], error) {
	l := &local[V]{cfg: cfg, codec: codec, report: report, marks: map[string]*mark{}}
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
		l.entries.Invalidate(name) // if a newer one has just taken its place, that only costs a read
		return nil
	}
	return e
}

// begin marks those of the names in gets that can be kept, and has gets read
// their TTLs too: Redis reports an expiry only when it gets round to the key.
// The caller must pass the result to end.
func (l *local[V]) begin(ctx context.Context, gets *step, now time.Time) (fetches []fetch) {
	matches := func(name string) bool { return strings.HasPrefix(name, l.cfg.Prefix) }
	if !l.prefixChecked.Swap(true) && !slices.ContainsFunc(gets.names, matches) {
		l.report(ctx, errPrefix)
	}
	for i, name := range gets.names {
		if watch := l.tracker.Watch(name); watch.Valid(now) {
			fetches = append(fetches, fetch{index: i, name: name, watch: watch, mark: l.mark(name)})
		}
	}
	if len(fetches) == 0 {
		return nil
	}
	gets.ops = make([]redisbatch.Op, 0, len(gets.names)+len(fetches))
	for _, name := range gets.names {
		gets.ops = append(gets.ops, redisbatch.Get(name))
	}
	for _, f := range fetches {
		gets.ops = append(gets.ops, redisbatch.Command("PTTL", f.name))
	}
	return fetches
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

// keep stores the reply to a read that began at the time began, unless the key has
// changed since.
func (l *local[V]) keep(f fetch, value, pttl *redisbatch.Result, began time.Time) {
	e := l.entryOf(value, pttl, f, began)
	if e == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.marks[f.name] == f.mark {
		l.entries.Set(strings.Clone(f.name), e)
	}
}

// end removes the marks of a read.
func (l *local[V]) end(fetches []fetch) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, f := range fetches {
		if f.mark.reads--; f.mark.reads == 0 && l.marks[f.name] == f.mark {
			delete(l.marks, f.name)
		}
	}
}

// entryOf returns nil for what is not to be kept.
func (l *local[V]) entryOf(value, pttl *redisbatch.Result, f fetch, began time.Time) *localEntry[V] {
	const noExpiry = -1
	left, err := pttl.Reply.Int()
	if value.Status != redisbatch.OK || err != nil || left < noExpiry || int64(len(value.Value)) >= l.cfg.MaxBytes {
		return nil
	}
	life := l.cfg.MaxAge
	if left != noExpiry && left <= life.Milliseconds() {
		life = time.Duration(left) * time.Millisecond
	}
	// The copy frees the rest of the reply's allocation, and the codec may keep the original.
	e := &localEntry[V]{stored: bytes.Clone(value.Value), watch: f.watch, expires: began.Add(life)}
	parsed, size := parse(e.stored, milli(began)), cap(e.stored)
	if !parsed.answers() {
		return nil
	}
	if l.codec != nil && parsed.kind == entryValue {
		header := e.stored[:len(e.stored)-len(parsed.payload)]
		e.stored, e.decoded = append([]byte(nil), header...), true
		if e.value, err = l.codec.Unmarshal(parsed.payload); err != nil {
			return nil // the read meets the same error, and reports it
		}
		held, _ := plainSize(reflect.ValueOf(e.value))
		size = max(size, held+cap(e.stored)) // a codec can expand the bytes, or make strings of them in place
	}
	e.weight = uint32(min(uint64(len(f.name)+size+int(reflect.TypeFor[V]().Size())+entryOverhead), math.MaxUint32))
	return e
}

// plainSize returns the bytes in the strings of v. It reports whether v is made of
// only strings, numbers and bools, so that assigning it copies all that can change.
func plainSize(v reflect.Value) (size int, plain bool) {
	part, parts := v.Index, 0
	switch kind := v.Kind(); {
	case kind == reflect.String:
		return v.Len(), true
	case kind == reflect.Struct:
		part, parts = v.Field, v.NumField()
	case kind == reflect.Array:
		parts = v.Len()
	case kind < reflect.Bool || kind > reflect.Complex128:
		return 0, false
	}
	for i := range parts {
		n, plain := plainSize(part(i))
		if size += n; !plain {
			return 0, false
		}
	}
	return size, true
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
	_ = l.tracker.Close() // it never fails
	l.entries.InvalidateAll()
}
