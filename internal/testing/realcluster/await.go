package realcluster

import (
	"errors"
	"fmt"
	"time"
)

// patience bounds every wait. It is generous because a loaded machine is slow,
// and only a broken test ever uses it up.
const patience = 30 * time.Second

// fatal marks an error that waiting will not cure.
type fatal struct{ error }

// await calls check until it returns nil or a fatal error, or patience runs out.
func await(what string, check func() error) error {
	deadline := time.Now().Add(patience)
	for pause := time.Millisecond; ; pause = min(2*pause, 20*time.Millisecond) {
		err := check()
		if err == nil {
			return nil
		}
		if f, ok := errors.AsType[fatal](err); ok {
			return f.error
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("waited %v for %s: %w", patience, what, err)
		}
		time.Sleep(pause)
	}
}
