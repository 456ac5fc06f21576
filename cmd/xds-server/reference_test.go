package main

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/internal/cli"
	"github.com/apilb/apilb/internal/client/observe"
	"github.com/apilb/apilb/internal/client/proxy"
	"github.com/apilb/apilb/internal/nodeproxy"
	"github.com/apilb/apilb/internal/server/controlplane"
	"github.com/apilb/apilb/internal/server/discovery"
)

var update = flag.Bool("update", false, "rewrite docs/reference.md")

// The reference is also the golden file for flags and metric names.
func TestReferenceIsCurrent(t *testing.T) {
	var page strings.Builder
	page.WriteString("# Reference\n\nGenerated from the code by `make generate`.\n")
	writeCommand(&page, newCommand())
	for _, cmd := range cli.NewCommand().Commands() {
		writeCommand(&page, cmd)
	}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	new(clientlb.Options).AddFlags(flags)
	page.WriteString("\n## clientlb flags\n")
	writeFlags(&page, flags)

	config := &rest.Config{Host: "https://127.0.0.1:1"}
	plane, err := controlplane.New(controlplane.Config{Cluster: config, Source: discovery.EndpointSlice})
	if err != nil {
		t.Fatal(err)
	}
	page.WriteString("\n## xds-server metrics\n")
	describer{&page}.MustRegister(plane.Metrics()...)
	page.WriteString("\n## apilb proxy metrics\n")
	describer{&page}.MustRegister(nodeproxy.Metrics(&proxy.Proxy{}, observe.New(), nil)...)
	page.WriteString("\n## clientlb metrics\n")
	lb, err := clientlb.New(t.Context(), config, clientlb.Options{Registerer: describer{&page}})
	if err != nil {
		t.Fatal(err)
	}
	lb.Close()

	const path = "../../docs/reference.md"
	if *update {
		err = os.WriteFile(path, []byte(page.String()), 0o600)
	}
	if stored, _ := os.ReadFile(path); err != nil || string(stored) != page.String() {
		t.Errorf("docs/reference.md is stale (%v): run make generate, and check that no released name has gone", err)
	}
}

func writeCommand(page *strings.Builder, cmd *cobra.Command) {
	for _, sub := range cmd.Commands() {
		writeCommand(page, sub)
	}
	if cmd.Hidden || cmd.HasSubCommands() {
		return
	}
	cmd.DisableFlagsInUseLine = true
	about := cmd.Long
	if about == "" {
		about = cmd.Short + "."
	}
	fmt.Fprintf(page, "\n## %s\n\n%s\n", cmd.UseLine(), about)
	writeFlags(page, cmd.Flags())
}

func writeFlags(page *strings.Builder, flags *pflag.FlagSet) {
	if !flags.HasFlags() {
		return
	}
	page.WriteString("\n| Flag | Default | Meaning |\n|---|---|---|\n")
	flags.VisitAll(func(f *pflag.Flag) {
		name, value := "--"+f.Name, f.DefValue
		if f.Shorthand != "" {
			name = "-" + f.Shorthand + ", " + name
		}
		if value == "[]" || value == "false" {
			value = ""
		}
		fmt.Fprintf(page, "| `%s` | %s | %s |\n", name, value, f.Usage)
	})
}

// describer is a registerer that writes down what it is given.
type describer struct{ page *strings.Builder }

var description = regexp.MustCompile(`fqName: "(\w+)", help: "(.*?)", .*variableLabels: \{(.*)\}\}`)

func (d describer) MustRegister(collectors ...prometheus.Collector) {
	descs := make(chan *prometheus.Desc, 100)
	for _, c := range collectors {
		c.Describe(descs)
	}
	close(descs)
	var rows []string
	for desc := range descs {
		m := description.FindStringSubmatch(desc.String())
		rows = append(rows, fmt.Sprintf("| `%s` | %s | %s |\n", m[1], m[3], m[2]))
	}
	slices.Sort(rows)
	d.page.WriteString("\n| Metric | Labels | Meaning |\n|---|---|---|\n" + strings.Join(rows, ""))
}

func (d describer) Register(c prometheus.Collector) error {
	d.MustRegister(c)
	return nil
}

func (describer) Unregister(prometheus.Collector) bool { return true }
