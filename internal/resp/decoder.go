package resp

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"slices"
	"strconv"
)

// A reply beyond these limits is an [ErrProtocol].
const (
	MaxDepth  = 128                  // of lists within lists
	MaxLine   = 1 << 20              // bytes of a header, status or simple error
	MaxLength = math.MaxInt32 - 1<<4 // bytes of a string, or elements of a list
)

const (
	// Values of up to maxSlabValue bytes are cut from shared slabs, which saves an
	// allocation for each. A value that is kept holds its whole slab alive, so slabs
	// come in four sizes: 1 KiB for values under 128 bytes, and then twice as much
	// each time that the values double. No value holds over 16 times its size, or 1 KiB.
	smallestSlab = 1 << 10
	slabSizes    = 4
	maxSlabValue = 512

	// Allocate at most this much for a string, or for a list, before its bytes arrive.
	firstRoom, firstElements = 64 << 10, 2 << 10

	longestInteger = len(":-9223372036854775808")
)

// ErrProtocol marks bytes that are not a reply. Its text never quotes them.
var ErrProtocol = errors.New("the server's reply is malformed")

func malformed(what string) error { return fmt.Errorf("%w: %s", ErrProtocol, what) }

// PushPolicy says what a [Decoder] does with a push.
type PushPolicy uint8

// The policies for pushes.
const (
	SkipPushes   PushPolicy = iota
	KeepPushes              // a push counts as a reply
	RejectPushes            // a push is an ErrProtocol
)

// A Decoder turns a stream of replies into values. It gives the same values
// however the stream is split, and keeps no reference to its input. It drops
// RESP3 attributes. The zero Decoder is ready for use; after an error it is not.
type Decoder struct {
	Pushes PushPolicy

	line   []byte // the start of a line whose end has not arrived
	marker byte   // of the string being read
	body   []byte // the start of that string
	need   int    // its bytes still to come, CRLF included; 0 between strings
	open   []list // outermost first
	hidden int    // how many of the open lists are dropped with all they hold
	slabs  [slabSizes]slab

	// These hold during one Decode.
	values []Value
	want   int
}

type slab struct {
	bytes []byte
	used  int
}

type list struct {
	size, left int
	hidden     bool
}

// Decode appends to values what p holds of the next want replies. It returns
// how many bytes it used and how many replies it completed. The values of an
// incomplete reply are appended too, each when all of it has arrived.
func (d *Decoder) Decode(values []Value, p []byte, want int) (_ []Value, used, replies int, err error) {
	d.values, d.want = values, want
	rest := p
	for len(rest) > 0 && d.want > 0 && err == nil {
		if d.need > 0 {
			rest, err = d.readBody(rest)
		} else if rest = d.readScalars(rest); len(rest) > 0 && d.want > 0 {
			rest, err = d.readLine(rest)
		}
	}
	if d.want == 0 {
		clear(d.slabs[:]) // the next replies may be another caller's
	}
	values, d.values = d.values, nil
	return values, len(p) - len(rest), want - d.want, err
}

// Between reports whether the stream so far ends between two replies.
func (d *Decoder) Between() bool { return d.need == 0 && len(d.line) == 0 && len(d.open) == 0 }

// Pending returns how many more bytes the string being read claims to have.
func (d *Decoder) Pending() int { return d.need }

// readScalars is the fast path. It takes the strings, short statuses and integers that p
// starts with and holds whole.
func (d *Decoder) readScalars(p []byte) []byte {
	if len(d.line) > 0 || d.hidden > 0 {
		return p
	}
	for d.want > 0 && len(p) > 0 {
		kind, start, end := Number, 1, 1
		switch p[0] {
		case '$':
			size, digits := leadingNumber(p[1:])
			kind, start = String, len("$\r\n")+digits
			if end = start + size; digits == 0 || start > len(p) || string(p[start-2:start]) != "\r\n" {
				return p
			}
		case '+':
			kind = Status
			fallthrough
		case ':':
			for end < min(len(p), longestInteger) && p[end] > '\r' { // It is too short for IndexByte to pay.
				end++
			}
		default:
			return p
		}
		if end+2 > len(p) || string(p[end:end+2]) != "\r\n" {
			break
		}
		d.add(kind, d.keep(p[start:end]))
		p = p[end+2:]
	}
	return p
}

func (d *Decoder) readLine(p []byte) (rest []byte, err error) {
	line := p
	if end := bytes.IndexByte(p, '\n'); end >= 0 {
		line, rest = p[:end+1], p[end+1:]
	}
	if len(d.line)+len(line) > MaxLine {
		return nil, malformed("a line is longer than 1 MiB")
	}
	if ended := line[len(line)-1] == '\n'; !ended || len(d.line) > 0 {
		d.line = append(d.line, line...)
		if !ended {
			return nil, nil
		}
		line, d.line = d.line, d.line[:0]
	}
	if len(line) < len("_\r\n") || line[len(line)-2] != '\r' {
		return nil, malformed("a line does not end in CRLF")
	}
	return rest, d.header(line[0], line[1:len(line)-2])
}

func (d *Decoder) header(marker byte, text []byte) error {
	switch marker {
	case '+':
		d.add(Status, d.keep(text))
	case '-':
		d.add(Error, d.keep(text))
	case ':', ',', '(':
		d.add(Number, d.keep(text))
	case '#':
		if string(text) != "t" && string(text) != "f" {
			return malformed("a boolean is neither true nor false")
		}
		digit := []byte{'0'}
		if text[0] == 't' {
			digit[0] = '1'
		}
		d.add(Number, d.keep(digit))
	case '_':
		d.add(Null, nil)
	case '$', '=', '!', '*', '~', '%', '|', '>':
		return d.sized(marker, text)
	default:
		return malformed("a reply has an unknown type")
	}
	return nil
}

// sized handles the header of a string or a list.
func (d *Decoder) sized(marker byte, text []byte) error {
	if string(text) == "-1" && (marker == '$' || marker == '*') {
		d.add(Null, nil)
		return nil
	}
	size, digits := leadingNumber(text)
	if digits == 0 || digits < len(text) {
		long, err := strconv.ParseUint(string(text), 10, 31)
		if err != nil || long > MaxLength {
			return malformed("a length is not a number below 2^31")
		}
		size = int(long)
	}
	switch marker {
	case '$', '=', '!':
		d.marker, d.need = marker, size+len("\r\n")
		return nil
	case '%', '|':
		if size > MaxLength/2 {
			return malformed("a length is not a number below 2^31")
		}
		size *= 2
	case '>':
		if d.Pushes == RejectPushes {
			return malformed("a push came in place of a reply")
		}
		if d.Pushes == KeepPushes && len(d.open) == 0 {
			return d.openList(Push, size, false)
		}
	}
	return d.openList(List, size, marker == '|' || marker == '>')
}

func (d *Decoder) openList(kind Kind, size int, hidden bool) error {
	if len(d.open) == MaxDepth {
		return malformed("lists are nested more than 128 deep")
	}
	switch {
	case size == 0 && hidden:
		return nil
	case size == 0:
		d.add(kind, nil)
		return nil
	case hidden:
		d.hidden++
	case d.hidden == 0:
		d.values = append(slices.Grow(d.values, 1+min(size, firstElements)), Value{Kind: kind, Len: uint32(size)})
	}
	d.open = append(d.open, list{size, size, hidden})
	return nil
}

func (d *Decoder) readBody(p []byte) (rest []byte, err error) {
	piece, rest := p[:min(len(p), d.need)], p[min(len(p), d.need):]
	total := len(d.body) + d.need
	d.need -= len(piece)
	body := piece
	if d.need > 0 || len(d.body) > 0 {
		if have := len(d.body) + len(piece); have > cap(d.body) {
			d.body = append(make([]byte, 0, min(total, max(firstRoom, 4*have))), d.body...)
		}
		if d.body = append(d.body, piece...); d.need > 0 {
			return rest, nil
		}
		body = d.body
	}
	body, ok := bytes.CutSuffix(body, []byte("\r\n"))
	if !ok {
		return nil, malformed("a string does not end in CRLF")
	}
	switch {
	case len(body) <= maxSlabValue: // the room can serve again
		body, d.body = d.keep(body), d.body[:0]
	case len(d.body) == 0:
		body = d.keep(body)
	default:
		d.body = nil
	}

	kind := String
	switch d.marker {
	case '!':
		kind = Error
	case '=':
		if len(body) < len("txt:") {
			return nil, malformed("a verbatim string has no format")
		}
		body = body[len("txt:"):]
	}
	d.add(kind, body)
	return rest, nil
}

// add records a complete value, which may complete the lists around it.
func (d *Decoder) add(kind Kind, data []byte) {
	if d.hidden == 0 {
		d.values = append(d.values, Value{Data: data, Kind: kind})
	}
	for len(d.open) > 0 {
		last := &d.open[len(d.open)-1]
		if last.left--; last.left > 0 {
			return
		}
		d.open = d.open[:len(d.open)-1]
		if last.hidden { // it is not an element of what surrounds it
			d.hidden--
			return
		}
	}
	d.want--
}

// keep returns a copy of data.
func (d *Decoder) keep(data []byte) []byte {
	size := len(data)
	if size > maxSlabValue {
		return bytes.Clone(data)
	}
	class := bits.Len(uint(size) / (smallestSlab / 8))
	s := &d.slabs[class]
	if len(s.bytes)-s.used < size || s.bytes == nil {
		s.bytes, s.used = make([]byte, min(d.valuesToCome()*size, smallestSlab<<class)), 0
	}
	kept := s.bytes[s.used : s.used+size : s.used+size]
	s.used += size
	copy(kept, data)
	return kept
}

// valuesToCome guesses that the other wanted replies are like the current one.
func (d *Decoder) valuesToCome() int {
	const most = smallestSlab // that any slab can hold
	others := min(d.want-1, most)
	if len(d.open) == 0 {
		return 1 + others
	}
	current := d.open[len(d.open)-1]
	return min(current.left, most) + others*min(current.size, most)
}
