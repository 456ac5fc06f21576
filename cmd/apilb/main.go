// Command apilb is the operator's tool. Installed as kubectl-apilb, it is also a kubectl plugin.
package main

import (
	"os"

	_ "k8s.io/client-go/plugin/pkg/client/auth"

	"github.com/apilb/apilb/internal/cli"
)

func main() { os.Exit(cli.Main(os.Args)) }
