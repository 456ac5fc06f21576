package cli

import (
	"cmp"
	"fmt"
	"os"
	"os/user"
	"strconv"
	"unicode/utf8"
)

// maxReason keeps a reason to what a table can show.
const maxReason = 200

// operator names who runs this command, as user@host. The cluster's name for
// them would say less, since administrators often share one kubeconfig.
func operator() string {
	name := "uid " + strconv.Itoa(os.Getuid())
	if current, err := user.Current(); err == nil {
		name = current.Username
	}
	host, _ := os.Hostname()
	return cmp.Or(os.Getenv("SUDO_USER"), name) + "@" + cmp.Or(host, "unknown")
}

func checkReason(reason string) error {
	if !utf8.ValidString(reason) || utf8.RuneCountInString(reason) > maxReason || printable(reason) != reason {
		return fmt.Errorf("--reason must be one line of at most %d printable characters", maxReason)
	}
	return nil
}
