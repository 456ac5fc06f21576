package cli

import "github.com/spf13/cobra"

func nodeCommands() []*cobra.Command { return nil }
