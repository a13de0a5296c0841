//go:build !linux

package realcluster

import "syscall"

// dieWithParent asks for nothing: only Linux can tie a child to its parent.
func dieWithParent() *syscall.SysProcAttr { return nil }
