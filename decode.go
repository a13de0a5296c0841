package redisbatch

import (
	"bytes"
	"errors"
	"io"
	"math"
	"strconv"
	"time"
)

// replyShape is what a command answers with, when not with an error.
type replyShape uint8

const (
	shapeIgnored       replyShape = iota // a status that belongs to no item
	shapeValue                           // a string, or nil for NotFound
	shapeValues                          // an array of those, one for each item
	shapeTTLAndValue                     // an array of a number and a string, or nil for NotFound
	shapeStatus                          // a status for all its items, or nil for NotFound
	shapeStatusOrTaken                   // a status, or nil for Conflict
	shapeNumber                          // 1 for OK, 0 for NotFound, -1 for Conflict
)

// Values up to maxSlabValue bytes are cut from shared allocations of at most
// slabSize, which saves an allocation for each and bounds what one keeps alive.
const (
	slabSize     = 4 << 10
	maxSlabValue = 512
)

var errUnexpectedReply = errors.New("the server's reply does not fit the command")

// A decoder turns the raw replies to a chunk's commands, in RESP2 or RESP3, into
// the chunk's replies. An item has one only when all of it has arrived.
// go-redis's typed commands would not do: they cannot tell a reply that was cut
// off from an empty one, and cost three allocations for each value of an MGET.
type decoder struct {
	chunk   *chunk
	command int  // the one being answered
	heard   bool // something has arrived

	line     []byte // a header, as far as it has arrived
	inArray  bool
	ttl      time.Duration
	value    []byte // the string being read
	missing  int    // bytes of it, and of the CRLF after it, still to come
	crlf     [2]byte
	slab     []byte
	unasking error // the refusal of the ASKING before this command
}

// Write takes the next bytes of the replies, cut anywhere.
func (d *decoder) Write(p []byte) (int, error) {
	if d.chunk.broken {
		return 0, errUnexpectedReply
	}
	d.heard = true
	for rest := p; len(rest) > 0; {
		if d.missing > 0 {
			n := copy(d.unfilled(), rest)
			d.filled(n)
			rest = rest[n:]
			continue
		}
		end := bytes.IndexByte(rest, '\n')
		if end < 0 {
			d.line = append(d.line, rest...)
			break
		}
		line := append(d.line, rest[:end]...)
		d.line, rest = line[:0], rest[end+1:]
		if len(line) < 2 || d.command == len(d.chunk.commands) || !d.header(line[0], line[1:len(line)-1]) {
			return 0, errUnexpectedReply
		}
	}
	return len(p), nil
}

// ReadFrom reads the body of a string straight into its value.
func (d *decoder) ReadFrom(r io.Reader) (total int64, err error) {
	for d.missing > 0 && err == nil {
		var n int
		n, err = r.Read(d.unfilled())
		d.filled(n)
		total += int64(n)
	}
	if d.missing == 0 {
		return total, nil
	}
	return total, err
}

// unfilled returns where the next bytes of a string go. In a slab, the CRLF
// lands where the next value will be.
func (d *decoder) unfilled() []byte {
	size := len(d.value)
	done := size + len(d.crlf) - d.missing
	switch {
	case cap(d.value) >= size+len(d.crlf):
		return d.value[done : size+len(d.crlf)]
	case done < size:
		return d.value[done:]
	}
	return d.crlf[done-size:]
}

func (d *decoder) filled(n int) {
	if d.missing -= n; d.missing == 0 {
		d.answer(Result{Status: OK, Value: d.value[:len(d.value):len(d.value)], TTL: d.ttl})
	}
}

// header handles one line, and reports whether it fits the command.
func (d *decoder) header(kind byte, text []byte) bool {
	k := d.chunk
	command := &k.commands[d.command]
	shape := command.shape
	if k.gate.state.Load() == gateClosed { // the reply is to a PING
		d.command++
		return true
	}
	if (kind == '-' || kind == '+') && d.inArray {
		return false
	}
	switch kind {
	case '-':
		d.refusal(command, serverError(string(text)))
		return true
	case '+':
		if shape != shapeIgnored && shape != shapeStatus && shape != shapeStatusOrTaken || string(text) != "OK" {
			return false
		}
		d.answerAll(command, Result{Status: OK})
		return true
	case '_':
		return d.null(shape)
	}

	n, err := strconv.ParseInt(string(text), 10, 64)
	switch {
	case err != nil:
		return false
	case kind == '$' && n == -1:
		return d.null(shape)
	case kind == '$' && n >= 0 && n < math.MaxInt-2 && (shape == shapeValue || d.inArray):
		d.value, d.missing = d.allocate(int(n)), int(n)+len(d.crlf)
	case kind == '*' && !d.inArray && (shape == shapeValues && int(n) == command.itemEnd-len(k.replies) || shape == shapeTTLAndValue && n == 2):
		d.inArray = true
	case kind == ':' && shape == shapeTTLAndValue && d.inArray:
		if n != -1 { // -1 is no expiry
			d.ttl = time.Duration(min(max(n, 1), math.MaxInt64/int64(time.Millisecond))) * time.Millisecond
		}
	case kind == ':' && shape == shapeNumber && n >= -1 && n <= 1:
		d.answer(Result{Status: [...]Status{Conflict, NotFound, OK}[n+1]})
	default:
		return false
	}
	return true
}

func (d *decoder) null(shape replyShape) bool {
	switch {
	case shape == shapeIgnored || shape == shapeNumber || d.inArray != (shape == shapeValues):
		return false
	case shape == shapeStatusOrTaken:
		d.answer(Result{Status: Conflict})
	default:
		d.answer(Result{Status: NotFound})
	}
	return true
}

func (d *decoder) refusal(command *command, refusal error) {
	if command.shape == shapeIgnored {
		d.answerAll(command, Result{})
		if command.Name() == "asking" {
			d.unasking = refusal
		}
		return
	}
	if d.unasking != nil && errorCode(refusal) == "MOVED" {
		refusal = d.unasking // the redirect is only its consequence
	}
	d.chunk.noteRefusal(refusal)
	d.answerAll(command, Result{Status: Failed, Err: refusal})
}

// answer records the reply of the next item.
func (d *decoder) answer(reply Result) {
	k := d.chunk
	k.replies = append(k.replies, reply)
	if len(k.replies) == k.commands[d.command].itemEnd {
		d.nextCommand()
	}
}

// answerAll records one reply for all the items of command.
func (d *decoder) answerAll(command *command, reply Result) {
	for k := d.chunk; len(k.replies) < command.itemEnd; {
		k.replies = append(k.replies, reply)
	}
	d.nextCommand()
}

func (d *decoder) nextCommand() {
	d.command++
	d.inArray, d.ttl, d.unasking = false, 0, nil
}

// allocate returns room for a value. A new slab is sized for the chunk's other
// items being like this one.
func (d *decoder) allocate(size int) []byte {
	if size > maxSlabValue {
		return make([]byte, size)
	}
	if len(d.slab) < size+len(d.crlf) {
		remaining := min(len(d.chunk.items)-len(d.chunk.replies), slabSize)
		d.slab = make([]byte, min(remaining*size+len(d.crlf), slabSize))
	}
	value := d.slab[:size]
	d.slab = d.slab[size:]
	return value
}
