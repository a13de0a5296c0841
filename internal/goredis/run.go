package goredis

import (
	"bytes"
	"context"
	"io"
	"iter"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// A run is one pipeline on its way through go-redis and the user's hooks. Nothing
// in it is reused, since a hook may keep or change what it is shown.
type run struct {
	addr string
	raw  *redis.RawWriteToCmd // writes every reply to the run

	allowed atomic.Int64 // a request in the high half, and how many of its commands may be written as they are
	reply   []byte       // the pieces of the current reply that the pipeline has not been given

	mu          sync.Mutex     // a hook may look at a command from another goroutine
	pipeline    *lane.Pipeline // nil once the run has ended
	released    bool
	heard       bool
	answered    bool
	unsent      bool  // it has ended with no connection
	failure     error // the first that go-redis reported; nothing after it is a reply
	misdirected bool  // the connection leads to the wrong server, and go-redis has been told
}

const (
	// Commands count as sent this many at a time, which spares most of them a lock.
	releaseStep = 32

	// Pieces are passed on at the end of each reply, and before there are this many bytes.
	maxHeld = 8 << 10

	// A string whose header is longer is passed on at once, to be checked before it is waited for.
	longHeader = len("$99999\r\n")
)

func newRun(p *lane.Pipeline, addr string) *run {
	r := &run{addr: addr, pipeline: p, reply: make([]byte, 0, 512)}
	r.raw = redis.NewRawWriteToCmd(context.Background(), r, "redisbatch")
	return r
}

// execute sends the pipeline. Its context never ends: other callers may share the
// pipeline, and the connection would be lost.
func (r *run) execute(client *redis.Client) error {
	p := r.pipeline
	total := 0
	for i := range p.Len() {
		_, count := p.Request(i)
		total += count
	}
	commands := make([]command, 0, total)
	cmders := make([]redis.Cmder, 0, total)
	for i := range p.Len() {
		request, count := p.Request(i)
		for n, args := range splitRequest(request, count) {
			commands = append(commands, command{RawWriteToCmd: r.raw, run: r, args: args, request: int32(i), nth: int32(n)})
			cmders = append(cmders, &commands[len(commands)-1])
		}
	}
	ctx := p.Context()
	pipe := client.Pipeline()
	if err := pipe.BatchProcess(ctx, cmders...); err != nil {
		return err
	}
	_, err := pipe.Exec(ctx)
	return err
}

// splitRequest yields the args of each of the commands in request, as strings.
func splitRequest(request []byte, commands int) iter.Seq2[int, []any] {
	return func(yield func(int, []any) bool) {
		rest := string(request)
		var room, previous []any
		for n := range commands {
			var count int
			count, rest = resp.CutArray(rest)
			if len(room) < count {
				room = make([]any, max(count, min(count*(commands-n), 4096)))
			}
			args := room[:count:count]
			room = room[count:]
			for i := range args {
				var arg string
				arg, rest = resp.CutArg(rest)
				if i < len(previous) && previous[i].(string) == arg { // an interface value costs an allocation
					args[i] = previous[i]
				} else {
					args[i] = arg
				}
			}
			if !yield(n, args) {
				return
			}
			previous = args
		}
	}
}

// outcome says how the run ended, given what execute returned.
func (r *run) outcome(err error) (lane.Outcome, error) {
	_ = r.flush() // the pipeline keeps the error
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.answered = r.pipeline.Complete(); r.answered {
		return lane.Answered, nil
	}
	err = firstOf(err, errNoReply)
	// If a hook has run the pipeline again, it is the first run that may have sent it.
	outcome, unsent := classify(firstOf(r.failure, err), r.released || r.heard, r.heard)
	if r.unsent = unsent; unsent {
		r.pipeline.Unsent(0, 0)
	}
	return outcome, err
}

// firstOf is cmp.Or for errors that may not be comparable.
func firstOf(a, b error) error {
	if a != nil {
		return a
	}
	return b
}

func (r *run) end() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pipeline = nil
	r.allowed.Store(0)
}

// release reports whether c may be written as it is.
func (r *run) release(c *command) bool {
	if allowed := r.allowed.Load(); int32(allowed>>32) == c.request && c.nth < int32(allowed) {
		return true
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pipeline == nil {
		return r.answered // a hook is only looking, unless it has left the pipeline running
	}
	_, count := r.pipeline.Request(int(c.request))
	upTo := min(int(c.nth)+releaseStep, count)
	if r.failure != nil || r.misdirected || !r.pipeline.Release(int(c.request), upTo) {
		return false
	}
	r.released = true
	r.allowed.Store(int64(c.request)<<32 | int64(upTo))
	return true
}

// endReply is told what go-redis made of a command: nil if its reply has come whole.
func (r *run) endReply(err error) {
	if r.flush() == nil && err != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.fail(err)
	}
}

// fail needs r.mu held.
func (r *run) fail(err error) {
	if r.failure == nil {
		r.failure = err
		r.allowed.Store(0)
		r.raw.SetErr(err) // which has go-redis drop the connection
	}
}

// Write takes the replies, in whatever pieces go-redis likes.
func (r *run) Write(piece []byte) (int, error) {
	r.reply = append(r.reply, piece...)
	if len(r.reply) > maxHeld || (len(piece) > longHeader && piece[0] == '$') {
		if err := r.flush(); err != nil {
			return 0, err
		}
	}
	return len(piece), nil
}

// ReadFrom spares io.Copy a buffer for each string.
func (r *run) ReadFrom(source io.Reader) (total int64, err error) {
	room := 32 << 10
	if limited, ok := source.(*io.LimitedReader); ok && limited.N < int64(room) {
		room = int(limited.N) + 1
	}
	for {
		// An error must come with a short count. io.CopyN drops it otherwise, and the
		// connection goes back to the pool with the rest of the reply still to come.
		if len(r.reply)+room > maxHeld {
			if err := r.flush(); err != nil {
				return 0, err
			}
		}
		r.reply = slices.Grow(r.reply, room)
		n, err := source.Read(r.reply[len(r.reply):cap(r.reply)])
		r.reply = r.reply[:len(r.reply)+n]
		total += int64(n)
		if err == io.EOF {
			return total, nil
		}
		if err != nil {
			return total, err
		}
	}
}

// flush passes the pieces that are held on to the pipeline.
func (r *run) flush() error {
	pieces := r.reply
	if len(pieces) == 0 {
		return nil
	}
	r.reply = r.reply[:0]
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.failure != nil {
		return r.failure
	}
	if r.pipeline == nil || (r.misdirected && r.pipeline.Complete()) {
		r.fail(errNoReply)
		return errNoReply
	}
	r.heard = true
	if pieces[0] == '-' && r.pipeline.BetweenReplies() {
		r.noteErrorReply(string(bytes.TrimSpace(pieces[1:])))
	}
	_, err := r.pipeline.Write(pieces)
	if err != nil {
		r.fail(err)
	}
	return err
}

// noteErrorReply shows go-redis the replies which mean that an address now leads
// to another server, so that it drops the connection and dials again.
func (r *run) noteErrorReply(reply string) {
	if topology.Misdirected(reply, r.addr) {
		if code := errorreply.Code(reply); code != "READONLY" && code != "MOVED" { // go-redis acts only on these
			reply = "READONLY the connection must be replaced after " + code
		}
		r.raw.SetErr(errorreply.New(reply))
		r.misdirected = true
		r.allowed.Store(0)
	}
}
