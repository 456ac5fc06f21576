package e2e

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

func TestEachApiserverTellsItsOwnFacts(t *testing.T) {
	c := shared(t)
	x, odd := c.XDS(t), c.Servers[2]
	installWidgets(t, c)
	restarted := time.Now().Truncate(time.Second)
	odd.RestartAs(t, cluster.Program(t, programs.PreviousAPIServer))
	x.AwaitStatus(t, "has the facts of the oldest version", func(s *status) bool {
		return !server(s, odd).GetStarted().AsTime().Before(restarted) && slices.Contains(server(s, odd).GetApiVersions(), "batch/v1")
	})
	odd.RestartWith(t, "--runtime-config=batch/v1=false")
	x.AwaitStatus(t, "names the server that lacks a group", func(s *status) bool {
		return slices.ContainsFunc(server(s, odd).GetDifferences(), func(d *apilbv1.Difference) bool {
			return d.GetKind() == apilbv1.DifferenceKind_DIFFERENCE_KIND_API_GROUPS && strings.Contains(d.GetDetail(), "does not serve batch/v1")
		})
	})
	for _, s := range c.Servers[:2] {
		got := server(must(x.Status(t))(t), s)
		apis := got.GetApiVersions()
		custom := slices.ContainsFunc(apis, func(api string) bool { return strings.Contains(api, "example") })
		if got.GetStarted() == nil || len(got.GetServiceAccountKeys()) != 1 || len(got.GetDifferences()) > 0 || custom {
			t.Errorf("got %v", got)
		}
		contains(t, strings.Join(apis, " "), "batch/v1", "apiextensions.k8s.io/v1", "apiregistration.k8s.io/v1", " v1")
	}
}
