//go:build unix

package realcluster

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"syscall"
)

func setSuspended(p *os.Process, suspended bool) error {
	if !suspended {
		return p.Signal(syscall.SIGCONT)
	}
	if err := p.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	// The signal takes a moment, in which the server could still answer. Where
	// there is no /proc, that cannot be helped.
	return await("the server to freeze", func() error {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.Pid))
		if err == nil && !bytes.Contains(stat, []byte(") T ")) {
			return errors.New("it is still running")
		}
		return nil
	})
}
