package lane

import (
	"errors"
	"fmt"
)

// ErrPanic marks a panic in the user's code on a goroutine that no caller owns.
var ErrPanic = errors.New("a hook, dialer or callback panicked")

func panicError(recovered any) error {
	if recovered == nil {
		return fmt.Errorf("%w: it ended its goroutine", ErrPanic)
	}
	return fmt.Errorf("%w: %v", ErrPanic, recovered)
}

// Protect runs f, and turns a panic into an [ErrPanic].
func Protect(f func() error) (err error) {
	defer func() {
		if recovered := recover(); recovered != nil {
			err = panicError(recovered)
		}
	}()
	return f()
}

// wrapped returns err as a comparable error, whatever a Dialer or a hook made it of.
func wrapped(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w", err)
}
