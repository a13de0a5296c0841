package exactjson

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"
)

// renamed reports whether data, which is valid JSON for a type of shape s, both has a
// field that the type lacks and lacks one that the type has. A field that JSON may
// leave out counts as lacking only beside an unknown one in the same object.
//
// It runs on every hit, so it reads the bytes once and allocates nothing.
func renamed(s *shape, data []byte) bool {
	r := reader{data: data}
	r.value(s, 0)
	return r.unknown && r.lacking
}

// A reader compares the field names in valid JSON with a shape. Its methods take a
// position in data and return a later one.
type reader struct {
	data             []byte
	unknown, lacking bool
}

// token skips the spaces and separators before a token.
func (r *reader) token(i int) int {
	for c := r.data[i]; c <= ' ' || c == ',' || c == ':'; c = r.data[i] {
		i++
	}
	return i
}

// value reads the next value. Its shape is nil if its fields are not to be checked.
func (r *reader) value(s *shape, i int) int {
	switch i = r.token(i); r.data[i] {
	case '"':
		return r.text(i)
	case '{', '[':
		for s != nil && s.pointer {
			s = s.elem
		}
		switch {
		case s == nil || s.custom:
			s = nil
		case s.object:
			return r.object(s, i)
		default:
			s = s.elem // the keys of a map are read as values, which is the same for a string
		}
		for i = r.token(i + 1); r.data[i] != ']' && r.data[i] != '}'; {
			i = r.token(r.value(s, i))
		}
		return i + 1
	}
	for i < len(r.data) && r.data[i] != ',' && r.data[i] != ']' && r.data[i] != '}' {
		i++
	}
	return i
}

// text reads the string that begins at i.
func (r *reader) text(i int) int {
	for {
		i += 1 + bytes.IndexByte(r.data[i+1:], '"')
		backslashes := 0
		for r.data[i-1-backslashes] == '\\' {
			backslashes++
		}
		if backslashes%2 == 0 {
			return i + 1
		}
	}
}

// object reads the object that begins at i, for a struct.
func (r *reader) object(s *shape, i int) int {
	next, known, required, unknown := 0, 0, 0, false
	for i = r.token(i + 1); r.data[i] != '}'; i = r.token(i) {
		// Fields mostly come in the struct's order.
		n, rest := next, r.data[i+1:]
		if n < len(s.fields) && hasName(rest, s.fields[n].name) {
			i += len(s.fields[n].name) + 2
		} else {
			end := r.text(i)
			n, i = s.find(r.data[i:end], next), end
		}
		if n < 0 {
			unknown, i = true, r.value(nil, i)
			continue
		}
		if next, known = n+1, known+1; !s.fields[n].optional {
			required++
		}
		i = r.value(s.fields[n].shape, i)
	}
	r.unknown = r.unknown || unknown
	r.lacking = r.lacking || required < s.required || unknown && known < len(s.fields)
	return i + 1
}

func hasName(data []byte, name string) bool {
	return len(data) > len(name) && data[len(name)] == '"' && string(data[:len(name)]) == name
}

// find returns the field that encoding/json decodes a quoted name into, or -1. It is
// probably soon after from.
func (s *shape) find(quoted []byte, from int) int {
	for i := range s.fields {
		if n := (from + i) % len(s.fields); hasName(quoted[1:], s.fields[n].name) {
			return n
		}
	}
	name := quoted[1 : len(quoted)-1]
	if bytes.IndexByte(name, '\\') >= 0 {
		var unquoted string
		_ = json.Unmarshal(quoted, &unquoted) // it is valid
		name = []byte(unquoted)
	}
	return slices.IndexFunc(s.fields, func(f field) bool { return strings.EqualFold(f.name, string(name)) })
}
