package realcluster

import "syscall"

// dieWithParent keeps a test that crashes or times out from leaving servers behind.
func dieWithParent() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
