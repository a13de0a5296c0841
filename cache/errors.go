package cache

import (
	"fmt"
	"maps"
	"slices"
)

// KeyErrors is the error of a method when some keys failed. The other keys did not.
type KeyErrors[K comparable] map[K]error

// Error gives the count and one cause, and names no key.
func (e KeyErrors[K]) Error() string {
	for _, err := range e {
		return fmt.Sprintf("cache: %d of the keys failed: %v", len(e), err)
	}
	return "cache: no key failed"
}

// Unwrap returns the keys' errors, for errors.Is and errors.As.
func (e KeyErrors[K]) Unwrap() []error { return slices.Collect(maps.Values(e)) }

func (e *KeyErrors[K]) add(key K, err error) {
	if *e == nil {
		*e = KeyErrors[K]{}
	}
	(*e)[key] = err
}

func (e KeyErrors[K]) orNil() error {
	if len(e) == 0 {
		return nil
	}
	return e
}
