// Package exactjson is encoding/json for values that must come back as they went
// in. The bytes are encoding/json's own, and three checks are added:
//
//   - [New] refuses a type of which JSON would drop a field.
//   - [Codec.Marshal] refuses a value that would come back altered.
//   - [Codec.Unmarshal] refuses bytes in which a field has another name.
//
// Errors of these checks name types and fields, and never hold data.
package exactjson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
)

var errRenamed = errors.New("the JSON has a field that the type lacks and lacks one that it has, as after a rename")

// A Codec converts values of type V. It is safe for concurrent use.
type Codec[V any] struct{ codec *codec }

// New returns the Codec for V, or an error that names a field which JSON would drop.
func New[V any]() (Codec[V], error) {
	c, err := newCodec(reflect.TypeFor[V]())
	return Codec[V]{c}, err
}

// Marshal returns v as JSON, if that decodes to an equal value. See [differ] for
// what counts as equal.
func (c Codec[V]) Marshal(v V) ([]byte, error) { return c.codec.marshal(reflect.ValueOf(&v).Elem()) }

// Unmarshal parses data as JSON. Fields may be missing from it, or unknown to V,
// but not both: then one has probably been renamed, and would come out empty.
func (c Codec[V]) Unmarshal(data []byte) (v V, err error) {
	err = c.codec.unmarshal(data, &v)
	return v, err
}

type codec struct {
	shape      *shape
	simple     bool // only a string that is not UTF-8 can alter a value
	hasStructs bool
}

func newCodec(t reflect.Type) (*codec, error) {
	s := survey{shapes: map[reflect.Type]*shape{}, simple: true}
	root := s.shapeOf(t)
	if s.err != nil {
		return nil, fmt.Errorf("JSON cannot hold all of %v: %w", t, s.err)
	}
	return &codec{shape: root, simple: s.simple, hasStructs: s.hasStructs}, nil
}

// marshal needs v to have an address.
func (c *codec) marshal(v reflect.Value) ([]byte, error) {
	if data, err := c.marshalAs(v, v.Interface()); err == nil {
		return data, nil
	}
	// Methods with pointer receivers are called only through a pointer. It comes second,
	// so that a value which does not need them has the bytes that json.Marshal gives it.
	return c.marshalAs(v, v.Addr().Interface())
}

// marshalAs encodes given, which is v or its address, and checks that v comes back.
func (c *codec) marshalAs(v reflect.Value, given any) ([]byte, error) {
	data, err := json.Marshal(given)
	// encoding/json writes U+FFFD for a byte that is not UTF-8.
	if err != nil || c.simple && !bytes.Contains(data, []byte(`\ufffd`)) && !bytes.Contains(data, []byte("\ufffd")) {
		return data, err
	}
	back := reflect.New(v.Type())
	if err := c.unmarshal(bytes.Clone(data), back.Interface()); err != nil { // an UnmarshalJSON method may write to its input
		return nil, fmt.Errorf("the JSON of a %v does not decode: %w", v.Type(), err)
	}
	if err := differ(c.shape, v, back.Elem()); err != nil {
		return nil, fmt.Errorf("JSON would alter a %v: %w", v.Type(), err)
	}
	return data, nil
}

func (c *codec) unmarshal(data []byte, into any) error {
	// The names are read first, because an UnmarshalJSON method may write to its input.
	isRenamed := c.hasStructs && renamed(c.shape, data)
	err := json.Unmarshal(data, into)
	if err == nil && isRenamed {
		return errRenamed
	}
	return err
}
