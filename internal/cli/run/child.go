package run

import (
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
)

func newChild(args, env []string) *exec.Cmd {
	child := exec.Command(args[0], args[1:]...) //nolint:gosec,noctx // The user's own command, which only signals end.
	child.Stdin, child.Stdout, child.Stderr, child.Env = os.Stdin, os.Stdout, os.Stderr, append(os.Environ(), env...)
	return child
}

func runChild(child *exec.Cmd) (code int, err error) {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, passedSignals...)
	defer signal.Stop(signals)
	if err := child.Start(); err != nil {
		return 127, err
	}
	ended := make(chan error, 1)
	go func() { ended <- child.Wait() }()
	for {
		select {
		case s := <-signals:
			// A terminal sends Ctrl-C to the child itself, and a second would cut its cleanup short.
			if s != os.Interrupt || !inForeground() {
				_ = child.Process.Signal(s)
			}
		case err := <-ended:
			exit, is := errors.AsType[*exec.ExitError](err)
			if !is {
				return 0, err
			}
			if status, is := exit.Sys().(syscall.WaitStatus); is && status.Signaled() {
				return 128 + int(status.Signal()), nil
			}
			return exit.ExitCode(), nil
		}
	}
}
