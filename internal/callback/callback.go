// Package callback runs the user's code: hooks, dialers, connections, codecs and
// loaders. It may panic, or call runtime.Goexit as t.Fatal does, on a goroutine that
// others are waiting for.
package callback

import (
	"errors"
	"fmt"
	"runtime/debug"
)

// ErrPanic is wrapped by the error for a callback that did not return.
var ErrPanic = errors.New("a hook, dialer or callback panicked")

var errGoexit = fmt.Errorf("%w: it ended its goroutine", ErrPanic)

// Run calls f, and then calls done whatever f did: with f's error if it returned, and
// otherwise with an [ErrPanic]. After a runtime.Goexit, Run does not return.
func Run(f func() error, done func(error)) {
	err := errGoexit
	defer func() {
		if recovered := recover(); recovered != nil {
			err = fmt.Errorf("%w: %v\n%s", ErrPanic, recovered, debug.Stack())
		}
		done(err)
	}()
	err = f()
}

// Protect returns f's error, or an [ErrPanic] if it panics. A runtime.Goexit still
// ends the calling goroutine.
func Protect(f func() error) (err error) {
	Run(f, func(result error) { err = result })
	return err
}

// Isolate is [Protect] on a goroutine of its own, so it survives a runtime.Goexit too.
func Isolate(f func() error) error {
	done := make(chan error)
	go Run(f, func(err error) { done <- err })
	return <-done
}
