// Package cli is the apilb command: its flags, its output and its exit codes.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/cli/run/incluster"
	"github.com/apilb/apilb/internal/program/version"
)

// exitError ends the program with a code other than 1. Its cause may be nil.
type exitError struct {
	code  int
	cause error
}

func (e exitError) Error() string { return fmt.Sprintf("exit status %d", e.code) }

// Main runs the command line, which starts with the program's name, and returns the exit code.
func Main(args []string) int {
	root := NewCommand()
	rest := args[1:]
	switch strings.TrimSuffix(filepath.Base(args[0]), ".exe") {
	case "kubectl_complete-apilb":
		// kubectl runs this name to complete a plugin's arguments.
		rest = append([]string{cobra.ShellCompRequestCmd}, rest...)
	case incluster.HelperName:
		return incluster.Helper(rest)
	case "kubectl-apilb":
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl apilb"}
	}
	root.SetArgs(rest)
	err := root.ExecuteContext(context.Background())
	code := 0
	if exit, is := errors.AsType[exitError](err); is {
		code, err = exit.code, exit.cause
	} else if err != nil {
		code = 1
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
	}
	return code
}

// NewCommand returns the whole command tree.
func NewCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "apilb",
		Short:         "Make several kube-apiservers behave like one that never goes down",
		Version:       version.String(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	root.AddCommand(
		bootstrapCommand(), proxyCommand(), injectCommand(), nodeCommand(), statusCommand(), historyCommand(), checkCommand(), forgetCommand(),
		drainCommand(), undrainCommand(), rollCommand(), weightCommand(), registerCommand(), kubeconfigCommand(), runCommand(), versionCommand(),
	)
	return root
}

// versionCommand is --version as kubectl and its plugins spell it.
func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), cmd.Root().DisplayName(), "version", cmd.Root().Version)
			return err
		},
	}
}

// complete offers fixed choices for a flag.
func complete(cmd *cobra.Command, flag, choices string) {
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(strings.Split(choices, ", "), cobra.ShellCompDirectiveNoFileComp)))
}
