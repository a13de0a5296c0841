package redisbatch

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/track"
)

// TrackOptions describes a [Tracker]. Its funcs run on the Tracker's goroutines,
// several at once. A panic in them is recovered.
type TrackOptions struct {
	// Prefix picks the keys that start with it. With "" it is every key.
	Prefix string

	// OnChange is told of keys that were written, deleted, expired, evicted or
	// migrated, by any client. It is required, and must be quick: while it runs,
	// nothing more is heard from that node.
	OnChange func(keys []string)

	// OnError is told why a node cannot be tracked, once until it has worked
	// again. The Tracker keeps trying. It may be nil.
	OnError func(error)
}

// A Tracker reports changes to keys over the whole cluster, for a cache in the
// process's memory. It is safe for concurrent use.
//
// To keep a copy of a key, take a [Watch] and note that the key is being read.
// Then read it. Keep the value only if OnChange has not named the key since the
// note, because a notice can overtake the reply. Use the copy until OnChange names
// the key, or the Watch is no longer valid. It is then stale by about a round trip
// at most, and by a second when a node fails.
type Tracker struct {
	prefix  string
	tracker *track.Tracker
	pin     // It is embedded for track.Unpin.
}

type pin = track.Pin

// Track starts a Tracker, which runs until it or c is closed. It connects in the
// background, and follows new primaries, moved slots and failovers by itself.
//
// It keeps one more connection to each primary, in RESP3 whatever c uses, and
// needs CLIENT TRACKING and CLUSTER NODES. c must be from [Open].
//
// A replica can still hold a value whose change has been reported. So until the
// Tracker is closed, a call of c that reads a key under the prefix goes to
// primaries, even with ReadFromReplicas.
func (c *Client) Track(opts TrackOptions) (*Tracker, error) {
	switch {
	case c.direct == nil:
		return nil, errors.New("redisbatch: tracking needs connections of its own: make the Client with Open, not New")
	case opts.OnChange == nil:
		return nil, errors.New("redisbatch: TrackOptions.OnChange is required")
	case c.direct.Context().Err() != nil:
		return nil, fmt.Errorf("redisbatch: tracking: %w", redis.ErrClosed)
	}
	cfg := track.Config{Table: c.table, Dialer: c.direct.Dialer, Prefix: opts.Prefix, OnChange: opts.OnChange}
	if opts.OnError != nil {
		cfg.OnError = func(err error) {
			opts.OnError(fmt.Errorf("redisbatch: tracking: %w", publicError(context.Background(), err)))
		}
	}
	return &Tracker{opts.Prefix, track.Start(c.direct.Context(), cfg), c.tracked.Add(opts.Prefix)}, nil
}

// readsTracked reports whether a Tracker of c follows one of the keys of l.
func (c *Client) readsTracked(l *ledger) bool {
	for prefix := range c.tracked.All {
		for i := range l.Items {
			for key := range l.in.at(i).Keys {
				if strings.HasPrefix(key, prefix) {
					return true
				}
			}
		}
	}
	return false
}

// Watch returns a token that is valid while changes to key are reported. It is never
// valid if key lacks the prefix, or its node is not being tracked at the moment. It
// does no I/O, and there is nothing to release.
func (t *Tracker) Watch(key string) Watch {
	if !strings.HasPrefix(key, t.prefix) {
		return Watch{}
	}
	return Watch{t.tracker.Watch(Slot(key))}
}

// Close ends every Watch and the Tracker's connections. It waits 250 ms at most
// for a func of [TrackOptions] that is running. Calling it again does nothing.
func (t *Tracker) Close() error {
	t.tracker.Close()
	track.Unpin(t)
	return nil
}

// A Watch says whether a [Tracker] is still reporting the changes to a key. The
// zero Watch is not valid.
type Watch struct{ watch track.Watch }

// Valid reports whether OnChange has been told of every change to the key from
// when the Watch was taken until at most a second before now. Pass [time.Now]; one
// reading can serve a whole batch.
//
// It turns false when the key's node is flushed, fails over, loses its connection
// or has been silent for a second, and when the key's slot moves. Take a new Watch
// and read the key again.
func (w Watch) Valid(now time.Time) bool { return w.watch.Valid(now) }
