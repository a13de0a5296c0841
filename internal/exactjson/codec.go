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
type Codec[V any] struct {
	shape *shape

	// Only a string that is not UTF-8 can alter a value of a simple type.
	simple     bool
	hasStructs bool
}

// New returns the Codec for V, or an error that names a field which JSON would drop.
func New[V any]() (*Codec[V], error) {
	t := reflect.TypeFor[V]()
	s := survey{shapes: map[reflect.Type]*shape{}, simple: true}
	root := s.shapeOf(t)
	if s.err != nil {
		return nil, fmt.Errorf("JSON cannot hold all of %v: %w", t, s.err)
	}
	return &Codec[V]{shape: root, simple: s.simple, hasStructs: s.hasStructs}, nil
}

// Marshal returns v as JSON, if that decodes to an equal value. See [differ] for
// what counts as equal.
func (c *Codec[V]) Marshal(v V) ([]byte, error) {
	data, err := json.Marshal(v)
	// encoding/json writes U+FFFD for a byte that is not UTF-8.
	if err == nil && c.simple && !bytes.Contains(data, []byte(`\ufffd`)) && !bytes.Contains(data, []byte("\ufffd")) {
		return data, nil
	}
	return c.marshalChecked(v, data, err)
}

// marshalChecked goes on from what json.Marshal gave for v.
func (c *Codec[V]) marshalChecked(v V, data []byte, err error) ([]byte, error) {
	if err == nil && c.check(&v, data) == nil {
		return data, nil
	}
	// Methods with pointer receivers are called only for what has an address. This comes
	// second, so that a value which never needed them keeps the bytes it has always had.
	if data, err = json.Marshal(&v); err == nil {
		err = c.check(&v, data)
	}
	if err != nil {
		return nil, err
	}
	return data, nil
}

func (c *Codec[V]) check(v *V, data []byte) error {
	back, err := c.Unmarshal(bytes.Clone(data)) // an UnmarshalJSON method may write to its input
	if err != nil {
		return fmt.Errorf("the JSON of a %v does not decode: %w", reflect.TypeFor[V](), err)
	}
	if err := differ(c.shape, reflect.ValueOf(v).Elem(), reflect.ValueOf(&back).Elem()); err != nil {
		return fmt.Errorf("JSON would alter a %v: %w", reflect.TypeFor[V](), err)
	}
	return nil
}

// Unmarshal parses data as JSON. Fields may be missing from it, or unknown to V,
// but not both: then one has probably been renamed, and would come out empty.
func (c *Codec[V]) Unmarshal(data []byte) (v V, err error) {
	if err = json.Unmarshal(data, &v); err == nil && c.hasStructs && renamed(c.shape, data) {
		err = errRenamed
	}
	return v, err
}
