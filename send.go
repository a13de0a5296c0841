package redisbatch

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/redis/go-redis/v9"
)

// This file and relay.go hold all that leans on what go-redis does but does not
// document; send_test.go pins it.
//
//   - It calls a command's Args in order to write it. No call, no bytes.
//   - It does not send a pipeline again that holds a RawWriteToCmd.
//   - A RawWriteToCmd keeps no state between replies, so commands can share one.
//   - It writes a reply's lines with Write and its strings with io.CopyN from
//     the connection's bufio.Reader, and stops at the first error.
//   - A *string argument is written as the string.
//   - It drops a connection whose pipeline's first command reports READONLY.
//
// Pipelines go to node clients, not to ClusterClient.Pipeline, which sends
// writes again after a lost reply, fails healthy nodes' commands along with a
// sick node's, and sleeps before it follows a redirect.

// wire is the part of a chunk that faces go-redis.
type wire struct {
	raw     *redis.RawWriteToCmd // writes every reply to the wire itself
	decoder decoder
	header  []byte // as far as it has come
	heard   bool   // some of a reply has come
	broken  bool   // go-redis has reported a failure, so nothing more is a reply

	lead  *wire // of the first chunk in the pipeline
	spent bool  // of the lead: the pipeline has an error, and must not run again

	// args[i] points to words[i] and cmders[i] to commands[i], over their whole
	// capacity, so that they are only made again when those slices grow.
	args   []any
	cmders []redis.Cmder
}

func newWire(k *chunk) wire {
	return wire{raw: redis.NewRawWriteToCmd(context.Background(), &k.wire, "redisbatch")}
}

func (w *wire) recycled() wire {
	w.raw.SetErr(nil)
	return wire{raw: w.raw, header: w.header[:0], args: w.args, cmders: w.cmders}
}

// Write takes the header lines of the replies, which come in pieces.
func (w *wire) Write(p []byte) (int, error) {
	if w.broken {
		return 0, errUnexpectedReply
	}
	w.heard = true
	if w.header = append(w.header, p...); !bytes.HasSuffix(p, []byte{'\n'}) {
		return len(p), nil
	}
	line := w.header
	w.header = line[:0]
	return len(p), w.decoder.line(line)
}

// ReadFrom takes the body of a string. At an array's first string it takes the
// rest of the array too, which saves go-redis an allocation and several calls
// for each value.
func (w *wire) ReadFrom(r io.Reader) (int64, error) {
	d := &w.decoder
	body, ok := r.(*io.LimitedReader)
	if !ok || !d.inString {
		return 0, errUnexpectedReply
	}
	size := body.N
	conn, direct := body.R.(*bufio.Reader)
	if !direct { // slower, and right with any go-redis
		conn = bufio.NewReaderSize(r, 0)
	}
	// An error must come with a short count. io.CopyN drops it otherwise, and the
	// connection goes back to the pool with the rest of the reply still to come.
	if err := d.body(conn); err != nil {
		return 0, err
	}
	if direct && d.inArray {
		return 0, cmp.Or(d.finishReply(conn), error(replyTaken{}))
	}
	return size, nil
}

// replyTaken stops go-redis from reading on in a reply. It passes for a
// server's error, after which go-redis goes on to the next command.
type replyTaken struct{}

func (replyTaken) Error() string { return "redisbatch: the reply has been read" }
func (replyTaken) RedisError()   {}

// A command is a stretch of its chunk's words, as a redis.Cmder.
type command struct {
	*redis.RawWriteToCmd
	chunk              *chunk
	wordStart, wordEnd int
	itemEnd            int // the command carries the chunk's items up to here
	shape              replyShape
}

// endCommand makes a command of the words and items added since the last one.
func (k *chunk) endCommand(shape replyShape) {
	start := 0
	if n := len(k.commands); n > 0 {
		start = k.commands[n-1].wordEnd
	}
	k.commands = append(k.commands, command{k.raw, k, start, len(k.words), len(k.items), shape})
}

var harmlessArgs = []any{"ping"}

// Args is the last moment before the command is written. A command cannot be
// taken out of a pipeline, so one that must not be sent turns into a PING: its
// call has reported it unsent, or a hook is running a failed pipeline again.
// A hook that merely reads Args can turn a Failed into an Unknown, never the
// other way.
func (c *command) Args() []any {
	k := c.chunk
	if k.lead.spent || !k.gate.pass() {
		return harmlessArgs
	}
	k.reached = max(k.reached, c.itemEnd)
	return k.args[c.wordStart:c.wordEnd:c.wordEnd]
}

func (c *command) SetErr(err error) {
	if _, taken := err.(replyTaken); err != nil && !taken { //nolint:errorlint // it is never wrapped
		c.chunk.broken, c.chunk.lead.spent = true, true
		c.RawWriteToCmd.SetErr(err)
	}
}

func (c *command) Name() string     { return c.chunk.words[c.wordStart] }
func (c *command) FullName() string { return c.Name() }
func (c *command) String() string   { return c.Name() }

// bind readies k for the pipeline that starts with lead, and returns its commands.
func (k *chunk) bind(lead *chunk) []redis.Cmder {
	k.decoder.chunk, k.lead = k, &lead.wire
	k.replies = slices.Grow(k.replies, len(k.items))
	if words := k.words[:cap(k.words)]; len(k.args) != len(words) {
		k.args = make([]any, len(words))
		for i := range words {
			k.args[i] = &words[i]
		}
	}
	if commands := k.commands[:cap(k.commands)]; len(k.cmders) != len(commands) {
		k.cmders = make([]redis.Cmder, len(commands))
		for i := range commands {
			k.cmders[i] = &commands[i]
		}
	}
	return k.cmders[:len(k.commands)]
}

var errNoReply = errors.New("a go-redis hook ended the pipeline without its replies")

// send runs chunks on n as one pipeline. The error is why replies are missing,
// if any are, and down says that n could not be reached or stayed silent.
func (t *topology) send(n *node, chunks []*chunk) (down bool, err error) {
	// No caller may end a pipeline: others may share it, and the connection would
	// be lost. A lone caller lends its values, for the sake of go-redis's hooks.
	ctx := context.Background()
	if len(chunks) == 1 {
		ctx = context.WithoutCancel(chunks[0].ctx)
	}
	t.watch(n)
	client := t.clientOf(n)
	if client == nil {
		err = t.relay(ctx, chunks)
	} else {
		err = pipeline(ctx, client, chunks)
	}

	complete, sent, answered := true, false, false
	for _, k := range chunks {
		complete = complete && len(k.replies) == len(k.items)
		sent = sent || k.reached > 0
		answered = answered || k.heard
	}
	if answered {
		n.trust()
	}
	if complete || err == nil {
		return false, errNoReply
	}
	if t.cluster != nil && errors.Is(err, redis.ErrClosed) {
		n.client.CompareAndSwap(client, nil)
	}
	if !answered {
		t.doubt(n)
		t.refreshSoon()
	}
	netErr, ok := errors.AsType[net.Error](err)
	// Wrapping makes the error comparable, whatever a Dialer or a hook returned.
	return !answered && (!sent || ok && netErr.Timeout() || isDialError(err)), fmt.Errorf("%w", err)
}

func pipeline(ctx context.Context, client *redis.Client, chunks []*chunk) error {
	pipe := client.Pipeline()
	for _, k := range chunks {
		if err := pipe.BatchProcess(ctx, k.bind(chunks[0])...); err != nil {
			return err
		}
	}
	_, err := pipe.Exec(ctx)
	return err
}

// noteRefusal shows go-redis the refusals which mean that an address now leads
// to another server, so that it drops the connection and dials again.
func (k *chunk) noteRefusal(refusal error) {
	k.refused = true
	if code := errorCode(refusal); code == "READONLY" || code == "MOVED" && redirectAddr(refusal.Error(), k.node) == k.node.addr {
		k.raw.SetErr(refusal)
		k.lead.spent = true
	}
}

func isDialError(err error) bool {
	opErr, ok := errors.AsType[*net.OpError](err)
	return ok && opErr.Op == "dial"
}
