package cache

import (
	"errors"
	"fmt"
	"maps"
	"runtime/debug"
	"slices"
)

// KeyErrors is the error of a method when some keys failed. The other keys did not.
type KeyErrors[K comparable] map[K]error

// Error gives the count and one cause, and names no key.
func (e KeyErrors[K]) Error() string { return describe(e, "key") }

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

// RowErrors is an error that Load returns to fail only the keys in it. The other
// keys that Load leaves out do not exist. It may be wrapped, but if it is joined
// with another error, every key that is left out fails.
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
	errClosed = errors.New("cache: the Cache was closed")
	errExited = errors.New("its goroutine exited")
)

// isolate runs f, which calls the user's code, on a goroutine of its own and waits
// for it. A panic or a runtime.Goexit becomes an error. Either would otherwise end
// one of the cache's goroutines while others wait for it.
func isolate(f func()) error {
	done := make(chan error)
	go protect(f, func(crash error) { done <- crash })
	return <-done
}

// protect calls f, and then calls ended whatever f did: with nil if it returned,
// and with an error if it panicked or exited.
func protect(f func(), ended func(crash error)) {
	crash := errExited
	defer func() {
		if p := recover(); p != nil {
			crash = fmt.Errorf("panic: %v\n%s", p, debug.Stack())
		}
		ended(crash)
	}()
	f()
	crash = nil
}
