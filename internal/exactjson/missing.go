package exactjson

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// missing returns an error if data, which is valid JSON, lacks a field that encoding a
// value of shape s would have written. Fields that s lacks do no harm, so after a field
// is added the old release reads the new one's entries, and they do not take turns to
// replace them.
//
// It runs on every hit, so it reads the bytes once and allocates nothing.
func (s *shape) missing(data []byte) error {
	r := reader{data: data}
	i, _ := r.token(0)
	r.value(s, i)
	if r.missing != nil {
		return fmt.Errorf("the JSON lacks field %s, as after it is added or renamed", r.missing.Name)
	}
	return nil
}

// A reader compares the field names in valid JSON with a shape. Its methods take a
// position in data and return a later one.
type reader struct {
	data    []byte
	missing *field
}

// token skips spaces and separators. It reports whether a value or a name comes next,
// rather than the end of an object or a list.
func (r *reader) token(i int) (at int, more bool) {
	for r.data[i] <= ' ' || r.data[i] == ',' || r.data[i] == ':' {
		i++
	}
	return i, r.data[i] != '}' && r.data[i] != ']'
}

// value reads the value at i. Its shape is nil if its fields are not to be checked.
func (r *reader) value(s *shape, i int) int {
	switch r.data[i] {
	case '"':
		return r.text(i)
	case '{', '[':
		for s != nil && s.kind == reflect.Pointer {
			s = s.elem
		}
		switch {
		case s == nil || s.encodes: // There is no telling what a method would have written.
			s = nil
		case s.kind == reflect.Struct && r.data[i] == '{':
			return r.object(s.fields, i)
		default:
			s = s.elem // A map's keys are read as values too, which is harmless for strings.
		}
		i, more := r.token(i + 1)
		for more {
			i, more = r.token(r.value(s, i))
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
	for {
		i += 1 + bytes.IndexByte(r.data[i+1:], '"')
		escaped := false
		for j := i - 1; r.data[j] == '\\'; j-- {
			escaped = !escaped
		}
		if !escaped {
			return i + 1
		}
	}
}

// object reads the object at i, for a struct.
func (r *reader) object(fields []field, i int) int {
	seen := append(make([]bool, 0, 64), make([]bool, len(fields))...)
	next := 0 // Fields mostly come in the struct's order.
	type member struct {
		next  int
		value []byte
	}
	var unknown []member
	i, more := r.token(i + 1)
	for more {
		n := next
		if n < len(fields) && hasName(r.data[i+1:], fields[n].key) {
			i += len(fields[n].key) + 2
		} else {
			end := r.text(i)
			n = findField(fields, r.data[i:end], next)
			i = end
		}
		start, _ := r.token(i)
		if n < 0 {
			i = r.value(nil, start)
			unknown = append(unknown, member{next, r.data[start:i]})
		} else {
			i = r.value(fields[n].shape, start)
			seen[n] = true
			next = n + 1
		}
		i, more = r.token(i)
	}
	for n := range fields {
		if f := &fields[n]; !seen[n] && !f.optional && (f.to == 0 || slices.Contains(seen[f.from:f.to], true)) {
			r.missing = f
		}
	}
	// A field that JSON may leave out has probably been renamed if an unknown one
	// stands in its place, with a value that would fill it.
	for _, m := range unknown {
		for n := m.next; n < len(fields) && !seen[n]; n++ {
			v := reflect.New(fields[n].Type)
			if json.Unmarshal(bytes.Clone(m.value), v.Interface()) == nil && !isEmpty(v.Elem()) {
				r.missing = &fields[n]
			}
		}
	}
	return i + 1
}

// hasName reports whether data begins with name and a closing quote.
func hasName(data []byte, name string) bool {
	return len(data) > len(name) && data[len(name)] == '"' && string(data[:len(name)]) == name
}

// findField returns the field that encoding/json decodes a quoted name into, or -1. It is
// probably soon after from.
func findField(fields []field, quoted []byte, from int) int {
	for i := range fields {
		if n := (from + i) % len(fields); hasName(quoted[1:], fields[n].key) {
			return n
		}
	}
	var name string
	_ = json.Unmarshal(quoted, &name) // It is valid.
	if n := slices.IndexFunc(fields, func(f field) bool { return f.key == name }); n >= 0 {
		return n
	}
	return slices.IndexFunc(fields, func(f field) bool { return strings.EqualFold(f.key, name) })
}
