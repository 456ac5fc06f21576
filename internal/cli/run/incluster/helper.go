package incluster

import (
	"fmt"
	"os"
	"runtime"
	"syscall"
)

// HelperName is the name under which this program starts itself again. Go can run no code between fork and exec.
const HelperName = "apilb-run-mount"

const self = "/proc/self/exe"

// Helper takes a view's folder, mounts it, and becomes the program whose path and arguments follow, if any do. It returns an exit code.
func Helper(args []string) int {
	if len(args) == 0 {
		fmt.Fprintln(os.Stderr, "error: only apilb run may start", HelperName)
		return 1
	}
	// The namespace and the capabilities are this thread's.
	runtime.LockOSThread()
	if err := mount(args[0]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 127
	}
	if len(args) == 1 {
		return 0
	}
	err := syscall.Exec(args[1], args[2:], os.Environ()) //nolint:gosec // The user's own command.
	fmt.Fprintf(os.Stderr, "error: %s: %v\n", args[1], err)
	return 127
}
