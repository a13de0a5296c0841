//go:build !unix

package realcluster

import (
	"errors"
	"fmt"
	"os"
)

func setSuspended(_ *os.Process, suspended bool) error {
	if suspended {
		return fmt.Errorf("freeze a server: %w", errors.ErrUnsupported)
	}
	return nil
}
