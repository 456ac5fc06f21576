package e2e

import (
	"context"
	"strings"
	"sync"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/traffic"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

// adminAccountToken returns the token of a new ServiceAccount that may do anything.
func adminAccountToken(t *testing.T, c *cluster.Cluster) string {
	t.Helper()
	admin, namespace := c.Servers[0].Admin, c.Namespace(t)
	accounts := admin.CoreV1().ServiceAccounts(namespace)
	must(accounts.Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "admin"}}, metav1.CreateOptions{}))(t)
	must(admin.RbacV1().ClusterRoleBindings().Create(t.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: namespace},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
		Subjects:   []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: namespace, Name: "admin"}},
	}, metav1.CreateOptions{}))(t)
	return must(accounts.CreateToken(t.Context(), "admin", &authenticationv1.TokenRequest{}, metav1.CreateOptions{}))(t).Status.Token
}

func TestRollStopsAtAServerThatCameBackWorse(t *testing.T) {
	_, key := testpki.NewCA("other").Write(cluster.Dir(t), "sa")
	wrongKey := []string{"--service-account-key-file=" + key, "--service-account-signing-key-file=" + key}
	for name, test := range map[string]struct {
		flags []string
		says  string
		// inPod gives xds-server a ServiceAccount's token too.
		inPod bool
	}{
		"a wrong key":                           {flags: wrongKey, says: "--allow keys"},
		"a wrong key that locks out xds-server": {flags: wrongKey, says: "--allow problem=credentials", inPod: true},
		"a missing API group":                   {flags: []string{"--runtime-config=batch/v1=false"}, says: "--allow api=batch/v1"},
	} {
		t.Run(name, func(t *testing.T) {
			c := shared(t)
			first, token := c.Servers[0], adminAccountToken(t, c)
			var flags []string
			if test.inPod {
				flags = []string{"--kubeconfig=" + c.KubeconfigFor(t, c.Servers[1], token)}
			}
			x, run := c.XDS(t, flags...), traffic.Start(t, c)
			config := c.Config(first.Address)
			config.BearerToken = token
			run.Add("go", cluster.Balance(t, config, optionsOn(c, x, first)).Config(), traffic.Mixed)
			run.Await()

			roll := startRoll(t, c, x)
			roll.turn(t, first, func() { first.RestartWith(t, test.flags...) })
			log := roll.ends(t, 1)
			contains(t, log, first.Advertised+" came back worse", test.says, first.Advertised+" is left drained")
			if strings.Count(log, "running sh") != 1 || strings.Contains(log, " rolled") {
				t.Errorf("it went on")
			}
			awaitDrained(t, c, x, first)
			run.Await()
			h := run.Finish()
			h.Keeps(t, "go")
			if s := h.Judge("go"); s.FailedReads+s.FailedWrites > 0 {
				t.Errorf("requests failed: %+v", s)
			}
			// A caller that is passed through cannot get round the bad server, so only the drain protects it.
			proxied := c.Config(cluster.Proxy(t, "--xds-server", x.Address, "--id", c.IDFor(1, true, first)).Address)
			proxied.BearerToken = token
			must(clientFor(proxied).BatchV1().Jobs(run.Namespace).List(t.Context(), metav1.ListOptions{}))(t)
		})
	}
}

func TestRollUpgradesByAMinorVersion(t *testing.T) {
	c := shared(t)
	for _, s := range c.Servers {
		s.RestartAs(t, cluster.Program(t, programs.PreviousAPIServer))
	}
	c.Heal(t)
	roll := startRoll(t, c, c.XDS(t))
	for _, s := range c.Servers {
		roll.turn(t, s, func() { s.RestartAs(t, cluster.Program(t, programs.APIServer)) })
	}
	if log := roll.ends(t, 0); strings.Count(log, " rolled") != len(c.Servers) || strings.Contains(log, "xds-server tells no") {
		t.Errorf("it did not compare and pass every server")
	}
}

func TestRollVerifiesAndLeavesOthersDrainsAlone(t *testing.T) {
	c := shared(t)
	x, first, second := c.XDS(t), c.Servers[0], c.Servers[1]
	restart := func() { cluster.Kill.Inject(t, first)() }

	c.Operate(t, x, "drain", second.Advertised, "--reason", "a new disk").OK(t)
	awaitDrained(t, c, x, second)
	contains(t, startRoll(t, c, x).ends(t, 1), second.Advertised+" is drained by ", "(a new disk), and a roll lifts no drain but its own")
	c.Operate(t, x, "undrain", second.Advertised, "--wait").OK(t)

	roll := startRoll(t, c, x, "--verify", `echo "checking $APILB_SERVER"; exit 3`)
	roll.turn(t, first, restart)
	contains(t, roll.ends(t, 1), "checking "+first.Advertised, "--verify failed for "+first.Advertised+": exit status 3", first.Advertised+" is left drained")

	// The next roll goes on from that drain. Meanwhile someone drains another server by hand.
	roll = startRoll(t, c, x, "--verify", "true")
	roll.turn(t, first, func() {
		restart()
		configMaps := first.Admin.CoreV1().ConfigMaps(x.Namespace)
		cluster.Eventually(t, "the policy is edited", func() error {
			cm := must(configMaps.Get(t.Context(), policy.Name, metav1.GetOptions{}))(t)
			cm.Data[policy.Key] = strings.Replace(cm.Data[policy.Key], "servers:\n", "servers:\n  "+second.Advertised+": {drain: true}\n", 1)
			_, err := configMaps.Update(t.Context(), cm, metav1.UpdateOptions{})
			return err
		})
	})
	contains(t, roll.ends(t, 1), first.Advertised+" rolled", second.Advertised+" is drained by someone who is not on record")
	awaitDrained(t, c, x, second)
}

func TestMaintenanceWithAFullEtcd(t *testing.T) {
	c := shared(t)
	x, etcd, first, second := c.XDS(t), c.Etcd.Members[0], c.Servers[0], c.Servers[1]
	c.Operate(t, x, "drain", second.Advertised).OK(t)
	awaitDrained(t, c, x, second)

	member := must(etcd.Client.Status(t.Context(), etcd.URL))(t).Header.GetMemberId()
	alarm := func(action etcdserverpb.AlarmRequest_AlarmAction) {
		request := &etcdserverpb.AlarmRequest{Action: action, MemberID: member, Alarm: etcdserverpb.AlarmType_NOSPACE}
		must(etcdserverpb.NewMaintenanceClient(etcd.Client.ActiveConnection()).Alarm(context.WithoutCancel(t.Context()), request))(t)
	}
	disarm := sync.OnceFunc(func() { alarm(etcdserverpb.AlarmRequest_DEACTIVATE) })
	defer disarm()
	alarm(etcdserverpb.AlarmRequest_ACTIVATE)
	rolled := startRoll(t, c, x, first.Advertised, "--min-serving=1").ends(t, 1)
	contains(t, rolled, "no server was drained or restarted")
	for _, said := range []string{rolled, c.Operate(t, x, "drain", first.Advertised).Stderr, c.Operate(t, x, "undrain", second.Advertised).Stderr} {
		contains(t, said, "NOSPACE", "etcdctl alarm disarm")
	}
	disarm()
	awaitDrained(t, c, x, second)
	c.Operate(t, x, "undrain", second.Advertised).OK(t)
}
