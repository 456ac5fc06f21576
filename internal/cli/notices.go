package cli

import (
	"fmt"
	"io"
	"sync"

	"github.com/go-logr/logr"
)

// notices turns a balancer's log into one plain line for each server that it skips.
type notices struct {
	out  io.Writer
	seen sync.Map
}

func (*notices) Init(logr.RuntimeInfo)            {}
func (*notices) Enabled(level int) bool           { return level <= 1 }
func (n *notices) WithName(string) logr.LogSink   { return n }
func (n *notices) WithValues(...any) logr.LogSink { return n }

func (n *notices) Info(_ int, message string, pairs ...any) {
	values := map[string]string{}
	for i := 0; i+1 < len(pairs); i += 2 {
		values[fmt.Sprint(pairs[i])] = fmt.Sprint(pairs[i+1])
	}
	server := values["server"]
	if server == "" {
		fmt.Fprintf(n.out, "apilb: %s (%s)\n", message, printable(values["cause"]))
	} else if _, said := n.seen.LoadOrStore(server, true); !said {
		fmt.Fprintf(n.out, "apilb: skipping %s: %s (%s)\n", server, values["cause"], printable(values["detail"]))
	}
}

func (n *notices) Error(err error, message string, _ ...any) {
	fmt.Fprintf(n.out, "apilb: %s: %v\n", message, err)
}
