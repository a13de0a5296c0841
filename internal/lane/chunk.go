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
	ReplyBytes   int             // how many are expected back; 0 if that is not known
	Writes       bool            // some command must not be sent twice
	Pausable     bool            // a server that pauses writes holds it too, even if it only reads
	SmallReplies bool            // it writes, and each reply is sure to be a few bytes
	NoResend     bool            // it has been recalled often enough, so it travels alone and stays where it is
	OneOfSeveral bool            // its call has other chunks for this node
	Streamed     bool            // it is one of many that its call sends in turn
	Background   bool            // no caller asked for it, so it does not prolong the probing of a silent node
	Timed        bool            // BackAt is wanted
	Deadline     time.Time       // zero for none
	MaxSilence   time.Duration   // how long a silence of the node it sits out before it is Skipped; 0 for any
	Context      context.Context // lends its values to a Sender's pipeline that carries only this chunk
	Caller       *Caller

	// These are valid once the chunk is back.
	Outcome  Outcome
	Err      error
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
	lane       *lane
	asked      int    // how much of a connection's maxAsked it takes up
	remembered bool   // its ReplyBytes come from an earlier, equal request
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

// A small chunk has at most so many items, and so many bytes in its request and replies.
const smallItems, smallBytes = 128, 64 << 10

// kind names the lane that the chunk belongs in.
func (c *Chunk) kind() kind {
	large := c.Items > smallItems || len(c.Request)+c.ReplyBytes > smallBytes || c.Streamed || c.NoResend
	onlyReads := !c.Writes && !c.Pausable
	switch {
	case large && onlyReads:
		return bulkReads
	case large:
		return bulkWrites
	case onlyReads:
		return reads
	case c.SmallReplies:
		return writes
	}
	return commands
}

// budget is the time that the chunk had when it was queued.
func (c *Chunk) budget() time.Duration { return c.timeLeft(c.QueuedAt) }

func (c *Chunk) timeLeft(now time.Time) time.Duration {
	if c.Deadline.IsZero() {
		return forever
	}
	return c.Deadline.Sub(now)
}

// waited reports whether the chunk has sat through so much of a silence. A limit of 0 or
// less is never reached.
func (c *Chunk) waited(limit, silence time.Duration, now time.Time) bool {
	return limit > 0 && min(silence, now.Sub(c.QueuedAt)) >= limit
}

// giveBack returns the chunk to its call. Nothing may touch it afterwards.
func (c *Chunk) giveBack(outcome Outcome, err error) {
	if c.Answered < c.Commands {
		c.Outcome = outcome
		c.Err = err
	}
	c.pipeline = nil
	if c.Timed {
		c.BackAt = time.Now()
	}
	caller := c.Caller
	c.back.Store(true)
	caller.wake()
}
