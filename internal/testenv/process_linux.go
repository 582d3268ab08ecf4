package testenv

import "syscall"

// dieWithParent keeps a test that panics or is killed from leaving a server behind.
func dieWithParent(attr *syscall.SysProcAttr, signal syscall.Signal) {
	attr.Pdeathsig = signal
}
