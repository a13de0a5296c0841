package exactjson

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"
)

// maxDepth is the deepest nesting that encoding/json decodes.
const maxDepth = 10000

// renamed reports whether data, the JSON for a type of shape s, both has a field that
// the type lacks and lacks one that the type has. A field that JSON may leave out
// counts as lacking only beside an unknown one in the same object. The result means
// nothing if data is not valid.
//
// It runs on every hit, so it reads the bytes once and allocates nothing.
func renamed(s *shape, data []byte) bool {
	r := reader{data: data}
	i, _ := r.token(0)
	r.value(s, i, 0)
	return r.unknown && r.lacking
}

// A reader compares the field names in JSON with a shape. Its methods take a
// position in data and return a later one.
type reader struct {
	data             []byte
	unknown, lacking bool
}

// token skips spaces and separators. It reports whether a value or a name comes next,
// rather than the end of an object, a list or the data.
func (r *reader) token(i int) (at int, more bool) {
	for ; i < len(r.data); i++ {
		if c := r.data[i]; c > ' ' && c != ',' && c != ':' {
			return i, c != '}' && c != ']'
		}
	}
	return i, false
}

// value reads the value at i. Its shape is nil if its fields are not to be checked.
func (r *reader) value(s *shape, i, depth int) int {
	if i >= len(r.data) || depth > maxDepth {
		return len(r.data)
	}
	switch r.data[i] {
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
			return r.object(s, i, depth)
		default:
			s = s.elem // a map's keys are read as values too, which is harmless for strings
		}
		i, more := r.token(i + 1)
		for more {
			i, more = r.token(r.value(s, i, depth+1))
		}
		return i + 1
	}
	for i < len(r.data) && r.data[i] != ',' && r.data[i] != ']' && r.data[i] != '}' {
		i++
	}
	return i
}

// text reads the string at i.
func (r *reader) text(i int) int {
	for start := i; ; {
		n := bytes.IndexByte(r.data[i+1:], '"')
		if n < 0 {
			return len(r.data)
		}
		i += 1 + n
		escaped := false
		for j := i - 1; j > start && r.data[j] == '\\'; j-- {
			escaped = !escaped
		}
		if !escaped {
			return i + 1
		}
	}
}

// object reads the object at i, for a struct.
func (r *reader) object(s *shape, i, depth int) int {
	next, known, required, unknown := 0, 0, 0, false
	i, more := r.token(i + 1)
	for more {
		n := next // fields mostly come in the struct's order
		if n < len(s.fields) && hasName(r.data[i+1:], s.fields[n].name) {
			i += len(s.fields[n].name) + 2
		} else {
			end := r.text(i)
			n, i = findField(s, r.data[i:end], next), end
		}
		var inner *shape
		if n < 0 {
			unknown = true
		} else if inner, next, known = s.fields[n].shape, n+1, known+1; !s.fields[n].optional {
			required++
		}
		i, _ = r.token(i)
		i, more = r.token(r.value(inner, i, depth+1))
	}
	r.unknown = r.unknown || unknown
	r.lacking = r.lacking || required < s.required || unknown && known < len(s.fields)
	return i + 1
}

// hasName reports whether data begins with name and a closing quote.
func hasName(data []byte, name string) bool {
	return len(data) > len(name) && data[len(name)] == '"' && string(data[:len(name)]) == name
}

// findField returns the field that encoding/json decodes a quoted name into, or -1. It is
// probably soon after from.
func findField(s *shape, quoted []byte, from int) int {
	for i := range s.fields {
		if n := (from + i) % len(s.fields); hasName(quoted[1:], s.fields[n].name) {
			return n
		}
	}
	name := bytes.Trim(quoted, `"`)
	if bytes.IndexByte(name, '\\') >= 0 {
		var unquoted string
		_ = json.Unmarshal(quoted, &unquoted) // if it is not valid, no field matches
		name = []byte(unquoted)
	}
	return slices.IndexFunc(s.fields, func(f field) bool { return strings.EqualFold(f.name, string(name)) })
}
