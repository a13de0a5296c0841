package lane

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/resp"
)

// A Chunk is the commands that one call sends to one node at one time, and
// their replies. The call fills it and submits it, and must not touch it again
// until it is back or withdrawn.
type Chunk struct {
	Request    []byte
	Commands   int
	Items      int
	ReplyBytes int             // how many are expected back
	Writes     bool            // some command must not be sent twice
	Alone      bool            // it does not share a pipeline
	Pinned     bool            // it has been recalled often enough, and now stays where it is
	Streamed   bool            // it is one of many that its call sends in turn
	Background bool            // no caller asked for it, so it does not prolong the probing of a silent node
	Deadline   time.Time       // zero for none
	MaxSilence time.Duration   // how long it waits without a byte from the node before it is TooQuiet; 0 for no limit
	Context    context.Context // lends its values to a pipeline that carries only this chunk
	Wakeup     *Wakeup
	Timed      bool
	Urgent     bool // wake the call for this chunk, and not only for its last one

	// These are valid once the chunk is back.
	Outcome  Outcome
	Err      error        // the Sender's, if it ended the chunk
	Values   []resp.Value // the replies; those after the first Answered are incomplete
	Answered int
	Sent     int    // how many of the first commands may have reached the node
	Received int    // the bytes of its replies, those that were only announced included
	Peer     string // the remote address of its connection, if the Sender knows it
	Borrowed bool   // a Sender may still be reading Request, so it must not be reused

	QueuedAt, TakenAt time.Time // TakenAt is zero if it never left the queue
	BackAt            time.Time // noted only if Timed is set

	back atomic.Bool

	// Guarded by Node.mu.
	lane       *lane // while it is queued
	prev, next *Chunk
	pipeline   *Pipeline // the last that took it, which may have given it back since
}

// Back reports whether the chunk belongs to its call again.
func (c *Chunk) Back() bool { return c.back.Load() }

// itemCost is the work of handling one item, counted as if it were bytes.
const itemCost = 64

// cost is how much of a window the chunk takes up.
func (c *Chunk) cost() int { return len(c.Request) + c.ReplyBytes + itemCost*c.Items }

// small reports whether the chunk is light enough to travel with calls that are
// bound by latency.
func (c *Chunk) small() bool {
	return c.Items <= 128 && len(c.Request)+c.ReplyBytes <= 64<<10 && !c.Streamed
}

// budget is the time that the chunk had when it was queued.
func (c *Chunk) budget() time.Duration { return c.timeLeft(c.QueuedAt) }

const forever = time.Duration(1<<63 - 1)

func (c *Chunk) timeLeft(now time.Time) time.Duration {
	if c.Deadline.IsZero() {
		return forever
	}
	return c.Deadline.Sub(now)
}

// giveBack returns the chunk to its call. Nothing may touch it afterwards.
func (c *Chunk) giveBack(outcome Outcome, err error) {
	if c.Answered == c.Commands {
		outcome, err = Answered, nil
	}
	c.Outcome, c.Err = outcome, err
	if c.Timed {
		c.BackAt = time.Now()
	}
	wakeup := c.Wakeup
	urgent := c.Urgent || outcome != Answered || c.hasErrorReply()
	c.back.Store(true)
	if wakeup.awaited.Add(-1) == 0 || urgent {
		select {
		case wakeup.C <- struct{}{}:
		default:
		}
	}
}

func (c *Chunk) hasErrorReply() bool {
	for i := range c.Values {
		if c.Values[i].Kind == resp.Error {
			return true
		}
	}
	return false
}

// A Wakeup tells a call that its chunks are back: all of them, or one that needs
// attention. It may also fire for nothing.
type Wakeup struct {
	C       chan struct{}
	awaited atomic.Int32
}

// NewWakeup returns a Wakeup that awaits no chunk.
func NewWakeup() *Wakeup { return &Wakeup{C: make(chan struct{}, 1)} }
