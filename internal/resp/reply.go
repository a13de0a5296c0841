package resp

import (
	"bufio"
	"slices"
)

// Read returns the next reply in r, with its elements. It is for connections that carry
// no calls, whose bytes are not worth reading in place.
func (d *Decoder) Read(r *bufio.Reader) (reply []Value, err error) {
	for whole := 0; whole == 0 && err == nil; {
		if _, err := r.Peek(1); err != nil {
			return nil, err
		}
		arrived, _ := r.Peek(r.Buffered())
		var used int
		reply, used, whole, err = d.Decode(reply, arrived, 1)
		_, _ = r.Discard(used)
	}
	return reply, err
}

// Text returns the text of a reply that is no list.
func Text(reply []Value) string { return string(reply[0].Data) }

// ErrorText returns the text of an error reply, and "" for any other.
func ErrorText(reply []Value) string {
	if reply[0].Kind != Error {
		return ""
	}
	return Text(reply)
}

// Fields reads a reply that has names and values in turn. Any other has none.
func Fields(reply []Value) map[string]string {
	fields := map[string]string{}
	for pair := range slices.Chunk(Elements(reply), 2) {
		fields[Text(pair[0])] = Text(pair[len(pair)-1])
	}
	return fields
}
