package run

import (
	"path/filepath"
	"slices"
	"strings"
)

// CommandLine is what apilb run was asked to run, with the program first.
type CommandLine []string

// own returns the arguments that are the program's own. Those after "--" are for a command that it runs in turn.
func (c CommandLine) own() []string {
	if end := slices.Index(c, "--"); end > 0 {
		return c[1:end]
	}
	return c[1:]
}

// find returns the value that the last of these flags has, and the argument that ends with it, which is 0 if there is none.
func (c CommandLine) find(flags ...string) (value string, at int) {
	own := c.own()
	for i, arg := range own {
		name, rest, joined := strings.Cut(arg, "=")
		switch {
		case !slices.Contains(flags, name):
		case joined:
			value, at = rest, i+1
		case i+1 < len(own):
			value, at = own[i+1], i+2
		}
	}
	return value, at
}

func (c CommandLine) kubeconfig() (path string, at int) { return c.find("--kubeconfig", "-kubeconfig") }

func (c CommandLine) choosesContext() bool {
	_, at := c.find("--context", "--kube-context")
	return at > 0
}

// dialect is the flags of a program whose command line apilb run knows.
type dialect struct {
	// spelling has the program's name for each of apilb run's flags.
	spelling map[string]string
	// direct are the flags that give it a server or credentials of its own, which the gateway cannot honour.
	direct []string
}

var (
	kubectlDialect = dialect{
		spelling: map[string]string{"context": "--context", "as": "--as", "server": "--server", "request-timeout": "--request-timeout"},
		direct:   []string{"--server", "-s", "--token", "--client-certificate", "--certificate-authority", "--tls-server-name", "--insecure-skip-tls-verify"},
	}
	helmDialect = dialect{
		spelling: map[string]string{"context": "--kube-context", "as": "--kube-as-user", "server": "--kube-apiserver"},
		direct:   []string{"--kube-apiserver", "--kube-token", "--kube-ca-file", "--kube-tls-server-name", "--kube-insecure-skip-tls-verify"},
	}
	dialects = map[string]dialect{"kubectl": kubectlDialect, "oc": kubectlDialect, "helm": helmDialect}
)

// Program returns the name of the program, without its folder.
func (c CommandLine) Program() string { return strings.TrimSuffix(filepath.Base(c[0]), ".exe") }

// directFlag returns a flag with which the program goes its own way, or "".
func (c CommandLine) directFlag() string {
	for _, arg := range c.own() {
		if flag, _, _ := strings.Cut(arg, "="); slices.Contains(dialects[c.Program()].direct, flag) {
			return flag
		}
	}
	return ""
}

// needsOwnFiles finds the commands that must see the user's own kubeconfig: "kubectl config", which shows and edits
// it, and "kubectl apilb". It returns how many arguments name the command, which is 0 for any other.
func (c CommandLine) needsOwnFiles() int {
	if program := c.Program(); program != "kubectl" && program != "oc" {
		return 0
	}
	// As cobra finds a subcommand: a flag with no "=" takes the next argument, unless it is a letter with its value attached.
	for i := 1; i <= len(c.own()); i++ {
		switch arg := c[i]; {
		case arg == "config" || arg == "apilb":
			return i + 1
		case !strings.HasPrefix(arg, "-"):
			return 0
		case !strings.Contains(arg, "=") && (strings.HasPrefix(arg, "--") || len(arg) == 2):
			i++
		}
	}
	return 0
}
