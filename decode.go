package redisbatch

import (
	"bufio"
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
	slabSize     = 16 << 10
	maxSlabValue = 512
)

var errUnexpectedReply = errors.New("the server's reply does not fit the command")

// A decoder turns the raw replies to a chunk's commands, in RESP2 or RESP3, into
// the chunk's replies. An item has one only when all of it has arrived.
// go-redis's typed commands would not do: they cannot tell a reply that was cut
// off from an empty one, and cost three allocations for each value of an MGET.
type decoder struct {
	chunk   *chunk
	command int // the one being answered

	inArray  bool
	inString bool // a string's header has come, and its body is next
	size     int  // of that string
	ttl      time.Duration
	unasking error // the refusal of the ASKING before this command
	slab     []byte
}

// finishReply reads the rest of the current command's reply.
func (d *decoder) finishReply(r *bufio.Reader) (err error) {
	for command := d.command; d.command == command && err == nil; {
		if d.inString {
			err = d.body(r)
		} else if !d.inArray || !d.bufferedValues(r) {
			var line []byte
			if line, err = r.ReadSlice('\n'); err == nil {
				err = d.line(line)
			}
		}
	}
	return err
}

// bufferedValues is the fast path of an MGET. It takes the strings that r holds
// whole, in one pass over its buffer, and reports whether there were any.
func (d *decoder) bufferedValues(r *bufio.Reader) bool {
	buffered, _ := r.Peek(r.Buffered())
	rest := buffered
	for d.inArray && len(rest) > 0 && rest[0] == '$' {
		size, digits := leadingNumber(rest[1:])
		start := len("$\r\n") + digits
		if digits == 0 || start+size+len("\r\n") > len(rest) || rest[start-1] != '\n' {
			break
		}
		d.answer(OK, d.keep(rest[start:start+size]))
		rest = rest[start+size+len("\r\n"):]
	}
	taken, _ := r.Discard(len(buffered) - len(rest))
	return taken > 0
}

// line takes a header, with its CRLF.
func (d *decoder) line(line []byte) error {
	if len(line) < len("_\r\n") || d.inString || d.command == len(d.chunk.commands) || !d.header(line[0], line[1:len(line)-2]) {
		return errUnexpectedReply
	}
	return nil
}

// body reads the string whose header has come.
func (d *decoder) body(r *bufio.Reader) (err error) {
	var value []byte
	rest := len("\r\n")
	if d.size+rest <= r.Size() {
		if value, err = r.Peek(d.size + rest); err == nil {
			value, rest = d.keep(value[:d.size]), len(value)
		}
	} else {
		value = make([]byte, d.size)
		_, err = io.ReadFull(r, value)
	}
	if err == nil {
		_, err = r.Discard(rest)
	}
	if err != nil {
		return err
	}
	d.inString = false
	d.answer(OK, value)
	return nil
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

	n, err := parseNumber(text)
	switch {
	case err != nil:
		return false
	case kind == '$' && n == -1:
		return d.null(shape)
	case kind == '$' && n >= 0 && n < math.MaxInt32 && (shape == shapeValue || d.inArray):
		d.inString, d.size = true, int(n)
	case kind == '*' && !d.inArray && (shape == shapeValues && int(n) == command.itemEnd-len(k.replies) || shape == shapeTTLAndValue && n == 2):
		d.inArray = true
	case kind == ':' && shape == shapeTTLAndValue && d.inArray:
		if n != -1 { // -1 is no expiry
			d.ttl = time.Duration(min(max(n, 1), math.MaxInt64/int64(time.Millisecond))) * time.Millisecond
		}
	case kind == ':' && shape == shapeNumber && n >= -1 && n <= 1:
		d.answer([...]Status{Conflict, NotFound, OK}[n+1], nil)
	default:
		return false
	}
	return true
}

// leadingNumber reads up to nine digits.
func leadingNumber(text []byte) (n, digits int) {
	for ; digits < min(len(text), 9) && text[digits]-'0' <= 9; digits++ {
		n = n*10 + int(text[digits]-'0')
	}
	return n, digits
}

func parseNumber(text []byte) (int64, error) {
	if n, digits := leadingNumber(text); digits > 0 && digits == len(text) {
		return int64(n), nil
	}
	return strconv.ParseInt(string(text), 10, 64)
}

func (d *decoder) null(shape replyShape) bool {
	switch {
	case shape == shapeIgnored || shape == shapeNumber || d.inArray != (shape == shapeValues):
		return false
	case shape == shapeStatusOrTaken:
		d.answer(Conflict, nil)
	default:
		d.answer(NotFound, nil)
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
func (d *decoder) answer(status Status, value []byte) {
	k := d.chunk
	k.replies = k.replies[:len(k.replies)+1] // bind has made room, and it is zeroed
	reply := &k.replies[len(k.replies)-1]
	reply.Status, reply.Value, reply.TTL = status, value, d.ttl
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

// keep returns a copy of value. A new slab is sized for the chunk's other items
// being like this one.
func (d *decoder) keep(value []byte) []byte {
	size := len(value)
	if size > maxSlabValue {
		return bytes.Clone(value)
	}
	if len(d.slab) < size || d.slab == nil {
		remaining := min(len(d.chunk.items)-len(d.chunk.replies), slabSize)
		d.slab = make([]byte, min(remaining*size, slabSize))
	}
	kept := d.slab[:size:size]
	d.slab = d.slab[size:]
	copy(kept, value)
	return kept
}
