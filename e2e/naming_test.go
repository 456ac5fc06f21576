package e2e

import (
	"strings"
	"testing"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

// awaitNamed waits until apilb status says something of one server, and of no other.
func awaitNamed(t *testing.T, x *cluster.XDS, odd *cluster.APIServer, text string) {
	t.Helper()
	x.Await(t, "says that only "+odd.Name+" "+text, func() error {
		table := cluster.APILB(t, "status", "--xds-server", x.Address).OK(t)
		_, rest, _ := strings.Cut(table, odd.Advertised)
		row, _, _ := strings.Cut(rest, "\n")
		return cluster.Expect(strings.Contains(row, text) && strings.Count(table, text) == 1, "its status is:\n%s", table)
	})
}

func TestAServerOfAnotherVersionIsNamed(t *testing.T) {
	c := shared(t)
	odd, x := c.Servers[2], c.XDS(t)
	check := []string{"check", "--kubeconfig", c.Kubeconfig(t), cluster.AddressMap(), "--xds-server"}
	contains(t, cluster.APILB(t, append(check, x.Address)...).OK(t),
		"[pass] the apiservers run one version", "[pass] the apiservers accept the same credentials", "[pass] the apiservers have the same ServiceAccount keys")
	newest := must(odd.Admin.Discovery().ServerVersion())(t)
	named := func(version string) {
		t.Helper()
		text := "runs " + version + ", against " + newest.GitVersion + " on 2 of 3"
		awaitNamed(t, x, odd, text)
		contains(t, cluster.APILB(t, "status", "--xds-server", x.Address, "-o", "wide").OK(t), "VERSION", " "+version+"\n")
		// It needs no xds-server to find this.
		contains(t, cluster.APILB(t, append(check, cluster.Address(cluster.IP(9)))...).Stdout, "[warn] the apiservers run one version", "cause:  "+odd.Address+" "+text+"\n")
	}

	odd.RestartAs(t, cluster.Program(t, programs.PreviousAPIServer))
	c.Heal(t)
	oldest := must(odd.Admin.Discovery().ServerVersion())(t)
	named(oldest.GitVersion)

	odd.Args[0] = cluster.Program(t, programs.APIServer)
	odd.RestartWith(t, "--emulated-version=1."+oldest.Minor)
	c.Heal(t)
	named(newest.GitVersion + " as 1." + oldest.Minor)
}

func TestAServerWithAnotherServiceAccountKeyIsNamed(t *testing.T) {
	c := shared(t)
	odd := c.Servers[2]
	withToken, withCertificate := deployBase(t, c)
	_, key := testpki.NewCA("other").Write(cluster.Dir(t), "sa")
	odd.RestartWith(t, "--service-account-key-file="+key, "--service-account-signing-key-file="+key)
	c.Heal(t)
	inPod, static := c.LaunchXDS(t, cluster.IP(1), "apilb-system", "--kubeconfig="+withToken), xdsAs(t, c, withCertificate)
	inPod.AwaitHealthy(t, c.Servers[:2]...)
	const keys = "has other ServiceAccount keys than 2 of 3"
	awaitNamed(t, inPod, odd, "rejects xds-server's credentials, accepted by 2 of 3")
	awaitNamed(t, static, odd, keys)
	awaitPrints(t, keys, "history", "--xds-server", static.Address)
	contains(t, metricsOf(t, static), `apilb_server_differs{kind="service_account_keys",server="`+odd.Advertised+`",xds_cluster="kube-apiserver"} 1`)

	for _, test := range []struct {
		kubeconfig string
		x          *cluster.XDS
		cause      string
		code       int
	}{
		{withToken, static, "rejects this user's credentials, accepted by 2 of 3", 1},
		{withCertificate, inPod, "rejects xds-server's credentials, accepted by 2 of 3", 1},
		{withCertificate, static, keys, 0},
	} {
		result := cluster.APILB(t, "check", "--kubeconfig", test.kubeconfig, "--xds-server", test.x.Address)
		contains(t, result.Stdout, "cause:  "+odd.Address+" "+test.cause+"\n", "--service-account-key-file")
		if result.Code != test.code {
			t.Errorf("where it %s, the exit code is %d, want %d", test.cause, result.Code, test.code)
		}
	}
}
