package cache

import "encoding/json"

// A Codec converts values to and from bytes. It must be safe for concurrent
// use. Unmarshal may keep the slice that it is given.
type Codec[V any] interface {
	Marshal(V) ([]byte, error)
	Unmarshal([]byte) (V, error)
}

// JSON is the [Codec] of encoding/json.
type JSON[V any] struct{}

// Marshal returns v as JSON.
func (JSON[V]) Marshal(v V) ([]byte, error) { return json.Marshal(v) }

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
