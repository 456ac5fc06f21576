package node

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	networkingv1 "k8s.io/api/networking/v1"
)

// wantRedirect checks the flags of both units. Two empty addresses mean that nothing is left of the redirection.
func (r *rig) wantRedirect(service, listener string) {
	r.t.Helper()
	_, listens, _ := strings.Cut(r.text("/etc/default/apilb-proxy"), "--pod-listen=")
	on := service != ""
	if strings.TrimSpace(listens) != listener || r.active[podsUnit] != on || r.enabled[podsUnit] != on || r.table != on || r.address != on ||
		on && !strings.Contains(r.text("/etc/default/apilb-pods"), "=--service="+service+"\n") {
		r.t.Fatalf("want %q led to %q, and the proxy listens on %q, after:\n%s\non:\n%s", service, listener, listens, strings.Join(r.changes, "\n"), r.state())
	}
}

func (r *rig) installWithPods() {
	r.t.Helper()
	r.options.Pods = new(true)
	r.want(r.install())
	r.options.Pods = nil
	r.wantRedirect("10.96.0.1:443", "169.254.74.45:7445")
}

func TestTheChoiceOfPodsLasts(t *testing.T) {
	simulate(t, func(r *rig) {
		r.join(balancer)
		r.noNFT = true
		r.want(r.install())
		r.wantRedirect("", "")
		r.noNFT = false
		r.installWithPods()
		r.wantRestarts(proxyUnit, podsUnit)

		r.put("/download/apilb-proxy", []byte("apilb-proxy 2"))
		r.want(r.install())
		r.wantRestarts(maintainUnit, proxyUnit, podsUnit)
		r.wantRedirect("10.96.0.1:443", "169.254.74.45:7445")

		r.options.Pods = new(false)
		r.want(r.install())
		r.wantRedirect("", "")
		at := func(prefix string) int {
			return slices.IndexFunc(r.changes, func(change string) bool { return strings.HasPrefix(change, prefix) })
		}
		if order := []int{0, at("delete the nftables table"), at("systemctl restart " + proxyUnit), at("remove the proxy's address")}; !slices.IsSorted(order) {
			r.t.Errorf("want the rule gone before the proxy restarts, and the address after: %q", r.changes)
		}
		if version := must(r.look()).record.Version; version != 1 {
			r.t.Errorf("an earlier release could not open version %d", version)
		}
	})
}

func TestTurningPodsOffCanBeInterrupted(t *testing.T) {
	step := 0
	for more := true; more && !t.Failed(); {
		step++
		simulate(t, func(r *rig) {
			r.join(balancer)
			r.installWithPods()
			r.options.Pods = new(false)
			more = r.killAt(step, func() { r.want(r.install()) })
			r.want(r.maintain())
			r.wantRedirect("", "")
		})
	}
	if step < 10 {
		t.Errorf("only %d steps were tried", step)
	}
}

func TestPodsFollowTheCluster(t *testing.T) {
	simulate(t, func(r *rig) {
		r.options.Pins, r.options.Pods = r.ca.pins(), new(true)
		r.want(r.install(first))
		r.want(r.status())
		r.wantRedirect("", "")

		r.join(Endpoint)
		r.want(r.status(), "pods: the kubernetes Service's address is not known yet")
		r.want(r.maintain())
		// The kubelet is moved to a proxy that need not restart again.
		r.wantRestarts(proxyUnit, podsUnit, kubeletUnit)
		r.wantRedirect("10.96.0.1:443", "169.254.74.45:7445")

		ctx, stop := context.WithCancel(r.t.Context())
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			r.Maintain(ctx, func(err error) { r.t.Errorf("reported %v", err) })
		}()
		time.Sleep(time.Minute)
		r.set(func() { r.clusterIP = "fd00:10:96::1" })
		time.Sleep(recheckEvery + time.Minute)
		stop()
		<-ended
		r.wantRedirect("[fd00:10:96::1]:443", "[fd61:7069:6c62::7445]:7445")

		for _, unusable := range []string{"None", "127.0.0.1", "fd00::1%a; flush ruleset"} {
			r.set(func() { r.clusterIP = unusable })
			r.want(r.maintainOnce(r.t.Context(), true), "usable cluster IP")
			r.wantRedirect("[fd00:10:96::1]:443", "[fd61:7069:6c62::7445]:7445")
		}

		r.reset()
		r.want(r.maintain())
		r.wantRedirect("", "")
	})
}

func TestTheProxyIsNotLedToItself(t *testing.T) {
	simulate(t, func(r *rig) {
		r.join(balancer)
		r.installWithPods()
		r.put(proxyState, []byte(`{"version": 1, "owner": "192.0.2.11:18000", "members": [{"name": "a", "address": "10.96.0.1:443"}]}`))
		r.want(r.maintain(), "would dial itself")
		r.wantRedirect("", "")
		r.want(r.status(), "would dial itself")

		r.put(proxyState, nil)
		r.want(r.install(first, "10.96.0.1:443"), "would dial itself")
		r.wantRedirect("", "")
		r.want(r.install(first))
		r.wantRedirect("10.96.0.1:443", "169.254.74.45:7445")
	})
}

func TestStatusNamesWhatIsInThePodsWay(t *testing.T) {
	simulate(t, func(r *rig) {
		warnings := func() (text string) {
			for _, f := range must(r.Status(r.t.Context())) {
				if f.Warning {
					text += f.Detail + "\n"
				}
			}
			return text
		}
		r.initialize(balancer)
		r.installWithPods()
		if got := warnings(); got != "" {
			r.t.Errorf("warned of %s", got)
		}

		r.put("/sys/class/net/cilium_host", nil)
		const policy = `{"metadata": {"namespace": "a", "name": %q}, "spec": {"policyTypes": [%q], "egress": [%s]}},`
		r.set(func() {
			r.unreached = `{"elem": {"val": "10.244.0.7", "limit": {"rate": 1}}}`
			r.policies = strings.TrimSuffix(fmt.Sprintf(policy+policy+policy, "in", "Ingress", "", "closed", "Egress", "", "open", "Egress", "{}"), ",")
		})
		r.want(r.status())
		for _, want := range []string{"keeps 10.244.0.7 from the proxy", "Cilium's socket balancer", "is not allowed by a/closed: "} {
			if got := warnings(); !strings.Contains(got, want) {
				r.t.Errorf("want %q in:\n%s", want, got)
			}
		}

		r.set(func() { r.active[podsUnit] = false })
		r.want(r.status(), podsUnit+" is not running", "pods go through kube-proxy (the rule has lapsed)")
	})
}

func TestWhichEgressRulesAllowTheProxy(t *testing.T) {
	for text, want := range map[string]bool{
		`{}`: true,
		`{"to": [{"ipBlock": {"cidr": "169.254.74.45/32"}}], "ports": [{"port": 7445}]}`:    true,
		`{"to": [{"ipBlock": {"cidr": "0.0.0.0/0"}}], "ports": [{"protocol": "TCP"}]}`:      true,
		`{"ports": [{"port": 53}, {"port": 6443, "endPort": 8443}]}`:                        true,
		`{"to": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["169.254.0.0/16"]}}]}`:        false,
		`{"to": [{"ipBlock": {"cidr": "192.0.2.0/24"}}, {"namespaceSelector": {}}]}`:        false,
		`{"ports": [{"port": 6443}, {"port": "https"}, {"port": 7445, "protocol": "UDP"}]}`: false,
	} {
		var rule networkingv1.NetworkPolicyEgressRule
		must(0, json.Unmarshal([]byte(text), &rule))
		if got := allows(rule, netip.MustParseAddrPort("169.254.74.45:7445")); got != want {
			t.Errorf("%s: got %t", text, got)
		}
	}
}
