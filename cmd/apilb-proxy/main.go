// Command apilb-proxy is apilb proxy as a small program of its own, for nodes and sidecars.
package main

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/pflag"

	"github.com/apilb/apilb/internal/cmdline"
	"github.com/apilb/apilb/internal/program/version"
)

func main() {
	if err := run(context.Background(), os.Args[1:], os.Stdout, os.Stderr); err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	var proxy cmdline.Proxy
	flags := pflag.NewFlagSet("apilb-proxy", pflag.ContinueOnError)
	proxy.AddFlags(flags)
	showHelp := flags.BoolP("help", "h", false, "Print this help.")
	showVersion := flags.Bool("version", false, "Print the version.")
	switch err := flags.Parse(args); {
	case err != nil:
		return fmt.Errorf("%w; see apilb-proxy --help", err)
	case *showHelp:
		fmt.Fprintf(stdout, "%s\n\nUsage:\n  apilb-proxy [flags]\n\nExamples:\n  apilb-proxy %s\n\nFlags:\n%s", cmdline.ProxyHelp, cmdline.ProxyExample, flags.FlagUsages())
	case *showVersion:
		fmt.Fprintln(stdout, "apilb-proxy version", version.String())
	case flags.NArg() > 0:
		return fmt.Errorf("unexpected argument %q: apilb-proxy takes only flags; see apilb-proxy --help", flags.Arg(0))
	default:
		return proxy.Run(ctx, stderr)
	}
	return nil
}
