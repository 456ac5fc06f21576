//go:build !unix

package run

import "os"

var passedSignals = []os.Signal{os.Interrupt}

func inForeground() bool { return true }
