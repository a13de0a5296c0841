package lane

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/resp"
)

// A Chunk is the commands that one call sends to one node at one time, and their
// replies. They travel in order on one connection. The call fills the chunk and
// submits it, and must not touch it again until it is back.
type Chunk struct {
	Request      []byte
	Commands     int
	Items        int
	ReplyBytes   int             // how many are expected back
	Writes       bool            // some command must not be sent twice
	Pinned       bool            // it has been recalled often enough, and now stays where it is
	OneOfSeveral bool            // its call has other chunks for this node
	Streamed     bool            // it is one of many that its call sends in turn
	Background   bool            // no caller asked for it, so it does not prolong the probing of a silent node
	Timed        bool            // BackAt is wanted
	Began        time.Time       // when its call did
	Deadline     time.Time       // zero for none
	MaxSilence   time.Duration   // how long it waits without a byte from the node before it is TooQuiet; 0 for no limit
	Context      context.Context // lends its values to a Sender's pipeline that carries only this chunk
	Caller       *Caller

	// These are valid once the chunk is back.
	Outcome  Outcome
	Err      error        // the transport's, if it ended the chunk
	Values   []resp.Value // the replies; those after the first Answered are incomplete
	Answered int
	Sent     int    // how many of the first commands may have reached the node
	Received int    // the bytes of its replies, those that were only announced included
	Peer     string // the remote address of its connection, if that is known
	Borrowed bool   // Request may still be being written, so it must not be reused

	QueuedAt, TakenAt time.Time // TakenAt is zero if it never left the queue
	BackAt            time.Time

	back atomic.Bool

	// Guarded by Node.mu.
	queue      *queue // that holds it, or nil
	prev, next *Chunk
	pipeline   *Pipeline // that holds it, or nil
	position   int       // among all the entries that its pipeline has had
}

// Back reports whether the chunk belongs to its call again.
func (c *Chunk) Back() bool { return c.back.Load() }

// itemCost is the work of handling one item, counted as if it were bytes.
const itemCost = 64

// cost is how much of a window the chunk takes up.
func (c *Chunk) cost() int { return len(c.Request) + c.ReplyBytes + itemCost*c.Items }

// kind returns the lane that the chunk belongs in.
func (c *Chunk) kind() kind {
	k := smallReads
	if c.Items > 128 || len(c.Request)+c.ReplyBytes > 64<<10 || c.Streamed {
		k = bulkReads
	}
	if c.Writes {
		k <<= 1
	}
	return k
}

// budget is the time that the chunk had when it was queued.
func (c *Chunk) budget() time.Duration { return c.timeLeft(c.QueuedAt) }

func (c *Chunk) timeLeft(now time.Time) time.Duration {
	if c.Deadline.IsZero() {
		return forever
	}
	return c.Deadline.Sub(now)
}

// canWait reports whether the chunk should stay unsent for another tick, now that replies
// have been missing for so long from a node with the given latency.
//
// A silence may mean that the node has become more distant, so a chunk keeps enough time for
// any route, and a hasty one goes at once. But once a near node has been silent for longer
// than a write's whole budget, that write is better off Failed than Unknown.
func (c *Chunk) canWait(now time.Time, silence, latency time.Duration) bool {
	return c.timeLeft(now)-tick > max(probeInterval, 4*latency) || c.Writes && latency < tick && silence >= c.budget()
}

// fresh reports whether the chunk will have four fifths of its budget left after another tick.
func (c *Chunk) fresh(now time.Time) bool { return c.timeLeft(now)-tick > c.budget()/5*4 }

// giveBack returns the chunk to its call. Nothing may touch it afterwards.
func (c *Chunk) giveBack(outcome Outcome, err error) {
	if c.Answered == c.Commands {
		outcome, err = Answered, nil
	}
	c.Outcome, c.Err, c.pipeline = outcome, err, nil
	if c.Timed {
		c.BackAt = time.Now()
	}
	caller := c.Caller
	c.back.Store(true)
	caller.wake()
}
