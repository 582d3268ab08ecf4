//go:build !linux

package testenv

import "syscall"

// dieWithParent does nothing: here a test that is killed leaves its servers behind.
func dieWithParent(*syscall.SysProcAttr, syscall.Signal) {}
