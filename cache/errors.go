package cache

import (
	"errors"
	"fmt"
	"maps"
	"slices"
)

// KeyErrors is the error of a method when some keys failed. The other keys did not.
type KeyErrors[K comparable] map[K]error

// Error gives the count and one cause, and names no key.
func (e KeyErrors[K]) Error() string { return describe(e, "key") }

// Unwrap returns the keys' errors, for errors.Is and errors.As.
func (e KeyErrors[K]) Unwrap() []error { return slices.Collect(maps.Values(e)) }

// RowErrors is an error that Load returns to fail only the keys in it. The rows that
// come with it are served and cached, and the other keys that Load leaves out do not
// exist. It may be wrapped, but if it is joined with another error, every key fails.
//
// It differs from [KeyErrors] because Load may merely be passing that on from
// another cache, and then it says nothing about the keys that are left out.
type RowErrors[K comparable] map[K]error

// Error gives the count and one cause, and names no key.
func (e RowErrors[K]) Error() string { return describe(e, "row") }

// Unwrap returns the rows' errors, for errors.Is and errors.As.
func (e RowErrors[K]) Unwrap() []error { return KeyErrors[K](e).Unwrap() }

// asRowErrors is errors.As, except that it does not look inside joined errors.
func asRowErrors[K comparable](err error) (RowErrors[K], bool) {
	for ; err != nil; err = errors.Unwrap(err) {
		if rows, ok := err.(RowErrors[K]); ok { //nolint:errorlint // this is the unwrapping
			return rows, true
		}
	}
	return nil, false
}

func describe[K comparable](errs map[K]error, noun string) string {
	for _, err := range errs {
		return fmt.Sprintf("cache: %d of the %ss failed: %v", len(errs), noun, err)
	}
	return "cache: no " + noun + " failed"
}

var (
	errClosed    = errors.New("cache: the Cache was closed")
	errNoLoader  = errors.New("cache: the call's loader is nil")
	errSameName  = errors.New("cache: Config.Key gives two different keys the same name")
	errUnasked   = errors.New("cache: Load returned a key that it was not asked for, so the keys that it left out are not cached as absent")
	errNesting   = errors.New("cache: Load keeps asking the cache for a key that it is loading")
	errContended = errors.New("cache: the key kept changing while Refresh tried to lease it")
	errOvertaken = errors.New("cache: other reloads kept taking the key over, and the old value is still there")
	errForgotten = errors.New("cache: the key may still be served, and is not remembered because too many others wait to be invalidated")
)
