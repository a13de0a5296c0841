package cache

import (
	"encoding/json"

	"github.com/redisbatch/redisbatch/internal/exactjson"
)

// A Codec converts values to and from bytes. It must be safe for concurrent
// use, as a large batch is decoded on several cores. Unmarshal may keep the slice
// that it is given.
type Codec[V any] interface {
	Marshal(V) ([]byte, error)
	Unmarshal([]byte) (V, error)
}

// JSON is the [Codec] of encoding/json, without the checks that the default makes.
// A value then lacks unexported fields, has U+FFFD for bytes that are not UTF-8, and
// has a float64 for any number in an interface. A field that an entry lacks is empty.
type JSON[V any] struct{}

// Marshal returns v as JSON. It uses MarshalJSON methods with pointer receivers too.
func (JSON[V]) Marshal(v V) ([]byte, error) { return json.Marshal(&v) }

// Unmarshal parses data as JSON.
func (JSON[V]) Unmarshal(data []byte) (v V, err error) {
	err = json.Unmarshal(data, &v)
	return v, err
}

// Bytes is the [Codec] that stores a []byte as it is.
type Bytes struct{}

// Marshal returns v.
func (Bytes) Marshal(v []byte) ([]byte, error) { return v, nil }

// Unmarshal returns data.
func (Bytes) Unmarshal(data []byte) ([]byte, error) { return data, nil }

// String is the [Codec] that stores a string as its bytes.
type String struct{}

// Marshal returns the bytes of v.
func (String) Marshal(v string) ([]byte, error) { return []byte(v), nil }

// Unmarshal returns data as a string.
func (String) Unmarshal(data []byte) (string, error) { return string(data), nil }

// isJSON reports whether codec's values are built by encoding/json.
func isJSON[V any](codec Codec[V]) bool {
	switch codec.(type) {
	case JSON[V], exactjson.Codec[V]:
		return true
	}
	return false
}
