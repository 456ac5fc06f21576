package check

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/apilb/apilb/internal/server/survey"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// alike names the servers that differ, as seen with the kubeconfig's credentials or with xds-server's.
func (c *Checker) alike(own survey.Survey, addresses []string, reported []*apilbv1.ServerStatus) {
	seen := map[string][]*apilbv1.Difference{}
	for _, hostPort := range addresses {
		seen[hostPort] = own.Differences(hostPort, "this user")
	}
	for _, s := range reported {
		hostPort := c.AddressMap.Apply(s.GetAddress())
		seen[hostPort] = append(seen[hostPort], s.GetDifferences()...)
	}
	for _, want := range []struct {
		kind      apilbv1.DifferenceKind
		name      string
		otherwise Outcome
		remedy    string
	}{
		{
			apilbv1.DifferenceKind_DIFFERENCE_KIND_VERSION, "the apiservers run one version", Warn,
			"finish the upgrade, and give them all the same --emulated-version",
		},
		{
			apilbv1.DifferenceKind_DIFFERENCE_KIND_CREDENTIALS, "the apiservers accept the same credentials", Fail,
			"give them all the same --service-account-key-file, --service-account-issuer, --client-ca-file and other authentication flags",
		},
		{
			// They differ rightly while a key is being rotated.
			apilbv1.DifferenceKind_DIFFERENCE_KIND_SERVICE_ACCOUNT_KEYS, "the apiservers have the same ServiceAccount keys", Warn,
			"give them all the same --service-account-key-file; until then, one may reject a token that another has issued",
		},
		{
			// They differ rightly during an upgrade.
			apilbv1.DifferenceKind_DIFFERENCE_KIND_API_GROUPS, "the apiservers serve the same API groups", Warn,
			"give them all the same --runtime-config and --feature-gates, or finish the upgrade; until then, a client finds a resource on one and not on another",
		},
	} {
		var causes []string
		for _, hostPort := range addresses {
			// One line for each server will do, so this user's finding stands for xds-server's.
			if i := slices.IndexFunc(seen[hostPort], func(d *apilbv1.Difference) bool { return d.GetKind() == want.kind }); i >= 0 {
				causes = append(causes, hostPort+" "+seen[hostPort][i].GetDetail())
			}
		}
		if len(causes) > 0 {
			c.expect(want.name, errors.New(strings.Join(causes, "; ")), want.otherwise, want.remedy)
		} else if own.Complete(want.kind) {
			c.expect(want.name, nil, Pass, "")
		}
	}
}

// probe goes by what the apiservers told each replica, which holds whichever user it runs as and whichever FlowSchema matches.
func (c *Checker) probe(replicas []*apilbv1.GetStatusResponse) {
	told, queued := 0, 0
	for _, r := range replicas {
		// A replica does not say until an apiserver has shown it.
		if r.ProbeExempt != nil {
			told++
			if !r.GetProbeExempt() {
				queued++
			}
		}
	}
	if told == 0 {
		return
	}
	var problem error
	if queued > 0 {
		problem = fmt.Errorf("no FlowSchema exempts it for %d of %d replicas, so one busy tenant can get an apiserver published as unhealthy", queued, told)
	}
	c.expect("xds-server's probe never waits in a queue", problem, Warn,
		"apply deploy/base/flowschema.yaml, and see that its subjects include the user that xds-server runs as")
}
