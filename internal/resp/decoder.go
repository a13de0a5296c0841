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

// A value beyond these limits is [Oversized].
const (
	MaxDepth  = 128                  // of lists within lists
	MaxLine   = 1 << 20              // bytes of a status, number or simple error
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

	// A string is allocated whole once it is no longer than trustedLength, or than trustFactor
	// times what has arrived of it. So a false claim of a huge length costs little memory.
	trustedLength = 8 << 20
	trustFactor   = 16

	// firstElements is the most that is allocated for a list before its elements arrive.
	firstElements = 2 << 10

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
	need   int64  // its bytes still to come, CRLF included; 0 between strings
	open   []list // outermost first
	slabs  [slabSizes]slab

	// Attributes, pushes and oversized values are dropped by counting, which takes no memory
	// however deep they are.
	dropping  int64 // how many more values
	oversized bool  // what is being dropped leaves an Oversized in its place

	// These hold during one Decode.
	values []Value
	want   int
}

type slab struct {
	bytes []byte
	used  int
}

type list struct{ size, left int }

// Decode appends to values what p holds of the next want replies. It returns
// how many bytes it used and how many replies it completed. The values of an
// incomplete reply are appended too, each when all of it has arrived.
func (d *Decoder) Decode(values []Value, p []byte, want int) (_ []Value, used, replies int, err error) {
	d.values = values
	d.want = want
	rest := p
	for len(rest) > 0 && d.want > 0 && err == nil {
		if d.need > 0 {
			rest, err = d.readBody(rest)
		} else if rest = d.readScalars(rest); len(rest) > 0 && d.want > 0 {
			rest, err = d.readLine(rest)
		}
	}
	if d.want == 0 {
		clear(d.slabs[:]) // The next replies may be another caller's.
	}
	values = d.values
	d.values = nil
	return values, len(p) - len(rest), want - d.want, err
}

// Between reports whether the stream so far ends between two replies.
func (d *Decoder) Between() bool {
	return d.need == 0 && len(d.line) == 0 && len(d.open) == 0 && d.dropping == 0
}

// Pending returns how many more bytes the string being read claims to have.
func (d *Decoder) Pending() int { return int(min(d.need, MaxLength)) }

// Room returns where the next bytes of the string being read will be kept, or nothing. Bytes
// that are read into it, and then passed to Decode, are not copied.
func (d *Decoder) Room() []byte { return d.body[len(d.body):cap(d.body)] }

// readScalars is the fast path. It takes the strings, short statuses and integers that p
// starts with and holds whole.
func (d *Decoder) readScalars(p []byte) []byte {
	if len(d.line) > 0 || d.dropping > 0 {
		return p
	}
	for d.want > 0 && len(p) > 0 {
		kind := Number
		start := 1
		end := 1
		switch p[0] {
		case '$':
			size, digits := leadingNumber(p[1:])
			kind = String
			start = len("$\r\n") + digits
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
	line, rest, ended := bytes.Cut(p, []byte("\n"))
	if !ended || len(d.line) > 0 {
		d.line = append(d.line, line[:min(len(line), MaxLine+1-len(d.line))]...)
		line = d.line
	}
	if len(line) > MaxLine && bytes.IndexByte([]byte("+-("), line[0]) < 0 {
		return nil, malformed("a line is longer than 1 MiB")
	}
	if !ended {
		return nil, nil
	}
	d.line = nil
	switch {
	case len(line) > MaxLine:
		d.add(Oversized, nil)
		return rest, nil
	case len(line) < len("_\r") || line[len(line)-1] != '\r':
		return nil, malformed("a line does not end in CRLF")
	}
	return rest, d.header(line[0], line[1:len(line)-1])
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
	short, digits := leadingNumber(text)
	size := int64(short)
	if digits == 0 || digits < len(text) {
		long, err := strconv.ParseUint(string(text), 10, 40)
		if err != nil {
			return malformed("a length is not a number below 2^40")
		}
		size = int64(long)
	}
	kind := List
	switch marker {
	case '$', '=', '!':
		d.marker = marker
		d.need = size + int64(len("\r\n"))
		if size > MaxLength {
			d.drop(1)
		}
		return nil
	case '%', '|':
		size *= 2
	case '>':
		if d.Pushes == RejectPushes {
			return malformed("a push came in place of a reply")
		}
		kind = Push
	}
	switch {
	case marker == '|' || (marker == '>' && (d.Pushes != KeepPushes || len(d.open) > 0 || d.dropping > 0)):
		d.dropping += size // It is not an element of what surrounds it.
	case size == 0:
		d.add(kind, nil)
	case d.dropping > 0 || size > MaxLength || len(d.open) == MaxDepth:
		d.drop(size)
	default:
		d.values = append(slices.Grow(d.values, 1+int(min(size, firstElements))), Value{Kind: kind, Len: uint32(size)})
		d.open = append(d.open, list{int(size), int(size)})
	}
	return nil
}

// drop drops the value that is beginning, which is made of so many.
func (d *Decoder) drop(values int64) {
	if d.dropping == 0 {
		d.oversized = true
		d.dropping++
	}
	d.dropping += values - 1
}

func (d *Decoder) readBody(p []byte) (rest []byte, err error) {
	missing := max(d.need-2, 0)
	piece := p[:min(int64(len(p)), missing)]
	if whole := d.body == nil && d.need <= int64(len(p)); !whole && d.dropping == 0 && len(piece) > 0 {
		d.extendBody(piece, len(d.body)+int(missing))
	}
	d.need -= int64(len(piece))
	for rest = p[len(piece):]; len(rest) > 0 && d.need > 0; rest = rest[1:] {
		if rest[0] != "\n\r"[d.need-1] {
			return nil, malformed("a string does not end in CRLF")
		}
		d.need--
	}
	if d.need > 0 {
		return nil, nil
	}

	body := d.body
	d.body = nil
	switch {
	case d.dropping > 0:
		d.add(Null, nil)
		return rest, nil
	case body == nil:
		body = d.keep(piece)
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

// extendBody adds piece to a string of the given size.
func (d *Decoder) extendBody(piece []byte, size int) {
	have := len(d.body) + len(piece)
	if have > cap(d.body) {
		if size > trustedLength && size/trustFactor > have {
			size = 4 * have
		}
		d.body = append(make([]byte, 0, size), d.body...)
	}
	if room := d.Room(); &room[0] != &piece[0] {
		copy(room, piece)
	}
	d.body = d.body[:have]
}

// add records a complete value, which may complete the lists around it.
func (d *Decoder) add(kind Kind, data []byte) {
	if d.dropping > 0 {
		if d.dropping--; d.dropping > 0 || !d.oversized {
			return
		}
		d.oversized = false
		kind = Oversized
		data = nil
	}
	d.values = append(d.values, Value{Data: data, Kind: kind})
	for len(d.open) > 0 {
		last := &d.open[len(d.open)-1]
		if last.left--; last.left > 0 {
			return
		}
		d.open = d.open[:len(d.open)-1]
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
		*s = slab{bytes: make([]byte, min(d.valuesToCome()*size, smallestSlab<<class))}
	}
	kept := s.bytes[s.used : s.used+size : s.used+size]
	s.used += size
	copy(kept, data)
	return kept
}

// valuesToCome guesses that the other wanted replies are like the current one.
func (d *Decoder) valuesToCome() int {
	const most = smallestSlab // No slab holds more values.
	others := min(d.want-1, most)
	if len(d.open) == 0 {
		return 1 + others
	}
	current := d.open[len(d.open)-1]
	return min(current.left, most) + others*min(current.size, most)
}
