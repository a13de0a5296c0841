// Package exactjson is encoding/json for values that must come back as they went
// in. The bytes and the answers are encoding/json's own, and three checks are added:
//
//   - [New] refuses a type of which JSON would drop a field.
//   - [Codec.Marshal] refuses a value that would come back altered.
//   - [Codec.Unmarshal] refuses bytes that lack a field.
//
// Errors of these checks name types and fields, and never hold data.
package exactjson

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"

	jsonv2 "github.com/go-json-experiment/json"
	jsonv1 "github.com/go-json-experiment/json/v1"
)

// With likeV1, json/v2 reads what encoding/json writes. It stays strict otherwise,
// and so refuses the odd inputs on which the two would differ.
var likeV1 = jsonv2.JoinOptions(
	jsonv2.MatchCaseInsensitiveNames(true), jsonv1.MatchCaseSensitiveDelimiter(true),
	jsonv1.FormatByteArrayAsArray(true), jsonv1.FormatBytesWithLegacySemantics(true), jsonv1.FormatDurationAsNano(true))

// A Codec converts values of type V. It is safe for concurrent use.
type Codec[V any] struct{ codec *codec }

// New returns the Codec for V, or an error that names a field which JSON would drop
// and tells the cache's user what to do.
func New[V any]() (Codec[V], error) {
	c, err := newCodec(reflect.TypeFor[V]())
	return Codec[V]{c}, err
}

// Marshal returns v as JSON, if that decodes to an equal value. See [differ] for
// what counts as equal.
func (c Codec[V]) Marshal(v V) ([]byte, error) { return c.codec.marshal(reflect.ValueOf(&v).Elem()) }

// Unmarshal parses data as JSON. It may have fields that V lacks, but must not lack
// one that V has: see [shape.missing].
func (c Codec[V]) Unmarshal(data []byte) (v V, err error) {
	err = c.codec.unmarshal(data, &v)
	return v, err
}

type codec struct {
	survey
	root *shape
}

func newCodec(t reflect.Type) (*codec, error) {
	c := &codec{survey: survey{shapes: map[reflect.Type]*shape{}}}
	c.root = c.shapeOf(t)
	switch {
	case c.dropped == nil:
		return c, nil
	case c.protobuf:
		return nil, fmt.Errorf("JSON cannot hold the protobuf message in %v. Set Config.Codec to one that calls proto.Marshal and proto.Unmarshal", t)
	}
	return nil, fmt.Errorf("JSON cannot hold all of %v: %w, so it would come back empty. Rename it, or tag it `json:\"-\"`. "+
		"To store it as it is, set Config.Codec to cache.JSON[%[1]v]{}", t, c.dropped)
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
	if err != nil || (!c.lossy && !bytes.Contains(data, []byte(`\ufffd`)) && !bytes.Contains(data, []byte("\ufffd"))) {
		return data, err
	}
	back := reflect.New(v.Type())
	if err := c.unmarshal(data, back.Interface()); err != nil {
		return nil, fmt.Errorf("the JSON of a %v does not decode: %w", v.Type(), err)
	}
	if err := differ(c.root, v, back.Elem()); err != nil {
		return nil, fmt.Errorf("JSON would alter a %v: %w", v.Type(), err)
	}
	return data, nil
}

// unmarshal leaves data as it is. into points to a zero value.
func (c *codec) unmarshal(data []byte, into any) error {
	// json/v2 is twice as fast. What it refuses, encoding/json may still take.
	if c.needsV1 || jsonv2.Unmarshal(c.lend(data), into, likeV1) != nil {
		reflect.ValueOf(into).Elem().SetZero()
		if err := json.Unmarshal(c.lend(data), into); err != nil {
			return err
		}
	}
	return c.root.missing(data)
}

// lend returns a copy of data if a method of the user's, which may write to it, is to get it.
func (c *codec) lend(data []byte) []byte {
	if c.callsUser {
		return bytes.Clone(data)
	}
	return data
}
