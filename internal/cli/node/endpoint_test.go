package node

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/util/cert"
)

// behindBalancer makes the rig an installed control-plane node of a cluster as kubeadm leaves it, in which no certificate has the proxy's address.
func (r *rig) behindBalancer() {
	r.initialize(balancer)
	r.want(r.install())
	own, other := r.ca.signFor("kube-apiserver", net.IP{192, 0, 2, 1}, net.IP{192, 0, 2, 11}), r.ca.signFor("kube-apiserver", net.IP{192, 0, 2, 1})
	r.put(apiserverCert, must(cert.EncodeCertificates(must(cert.ParseCertsPEM(own))...)))
	r.set(func() {
		r.serving[first] = func() []byte {
			return append([]byte(r.text(apiserverCert)), own[strings.Index(string(own), "-----BEGIN EC"):]...)
		}
		r.serving[second] = func() []byte { return other }
	})
	r.createSettings(balancer)
}

func (r *rig) createSettings(endpoint string) {
	const kubeconfig = `"{apiVersion: v1, kind: Config, clusters: [{name: '', cluster: {server: 'https://%s', certificate-authority: /ca.crt}}]}"`
	r.create(kubeSystem+"/configmaps/kubeadm-config", `data: {ClusterConfiguration: "{controlPlaneEndpoint: '`+endpoint+`', clusterName: mine, apiServer: {}}"}`)
	r.create(kubeSystem+"/configmaps/kube-proxy", fmt.Sprintf("data: {config.conf: kept, kubeconfig.conf: "+kubeconfig+"}", endpoint))
	r.create(clusterInfo, fmt.Sprintf("data: {kubeconfig: "+kubeconfig+"}", endpoint))
	r.create(kubeProxy, "spec: {}")
	r.create("/apis", "groups: [{name: apps}]")
}

// setEndpoint returns all that the command printed.
func (r *rig) setEndpoint(endpoint string, force bool) (string, error) {
	r.changes = nil
	next, err := r.SetEndpoint(r.t.Context(), EndpointOptions{Endpoint: endpoint, Force: force, Warn: func(text string) { r.changes = append(r.changes, text) }})
	return strings.Join(append(r.changes, next), "\n"), err
}

// everything describes the node and the cluster.
func (r *rig) everything() (text string) {
	r.set(func() { text = string(must(json.Marshal(r.objects))) })
	return r.state() + text
}

func (r *rig) wantEndpoint(endpoint string) {
	r.t.Helper()
	r.wantText(r.object(kubeSystem+"/configmaps/kubeadm-config"), "controlPlaneEndpoint: "+endpoint, "clusterName: mine")
	r.wantText(r.object(kubeSystem+"/configmaps/kube-proxy"), "server: https://"+endpoint, "/ca.crt", "kept")
	r.wantText(r.object(clusterInfo), "server: https://"+endpoint)
	r.wantText(r.object(kubeProxy), endpoint)
	r.wantText(r.text(adminConf), "server: https://"+endpoint, "client-key-data")
	r.wantText(r.text(kubeletConf), "server: https://"+first)
}

func TestLeavingABalancerAndGoingBack(t *testing.T) {
	simulate(t, func(r *rig) {
		r.behindBalancer()
		oldCert, oldAdmin := r.text(apiserverCert), r.text(adminConf)
		unchanged := func(dryRun bool, wants ...string) string {
			r.t.Helper()
			before := r.everything()
			r.DryRun = dryRun
			out, err := r.setEndpoint(Endpoint, false)
			r.DryRun = false
			r.want(err, wants...)
			if r.everything() != before {
				r.t.Fatalf("something was changed:\n%s", out)
			}
			return out
		}
		r.wantText(unchanged(true), "change "+apiserverCert, "dry run")
		r.wantText(must(r.setEndpoint(Endpoint, false)), "not yet in the certificate of "+second)
		was, is := must(cert.ParseCertsPEM([]byte(oldCert)))[0], must(must(r.look()).readCerts(apiserverCert))[0]
		if fmt.Sprint(is.IPAddresses, is.DNSNames, is.NotAfter) != fmt.Sprint("[192.0.2.1 192.0.2.11 127.0.0.1] ", was.DNSNames, was.NotAfter) || r.text(adminConf) != oldAdmin {
			r.t.Errorf("the certificate has %v until %s, after %q", is.IPAddresses, is.NotAfter, r.changes)
		}
		unchanged(false, "nothing was changed", "not yet in the certificate of "+second)

		r.set(func() { delete(r.serving, second) })
		r.wantText(unchanged(true), "change the ConfigMap kube-public/cluster-info", "restart kube-proxy", "change "+adminConf)
		must(r.setEndpoint(Endpoint, false))
		r.wantEndpoint(Endpoint)
		r.wantText(r.object(kubeSystem+"/configmaps/kubeadm-config"), `certSANs:\n  - 192.0.2.1\n`)
		unchanged(false)
		for name, want := range map[string]string{"apiserver.crt": oldCert, "admin.conf": oldAdmin, "kube-proxy.yaml": balancer} {
			saved := must(filepath.Glob(r.path("/etc/kubernetes/tmp/*/" + name)))
			if len(saved) != 1 || must(os.Stat(saved[0])).Mode() != 0o600 {
				r.t.Fatalf("the backups of %s are %q", name, saved)
			}
			r.wantText(string(must(os.ReadFile(saved[0]))), want)
		}

		r.want(r.uninstall(), "set-endpoint")
		must(r.setEndpoint(balancer, false))
		r.wantEndpoint(balancer)
		r.want(r.uninstall())
		if strings.Contains(r.object(ownNode), Endpoint) {
			r.t.Errorf("the Node is still marked: %s", r.object(ownNode))
		}
	})
}

func TestAChangeOfEndpointThatIsKilledCanBeRepeated(t *testing.T) {
	step := 0
	for more := true; more && !t.Failed(); {
		step++
		simulate(t, func(r *rig) {
			r.behindBalancer()
			r.set(func() { delete(r.serving, second) })
			more = r.killAt(step, func() { must(r.setEndpoint(Endpoint, false)) })
			must(r.setEndpoint(Endpoint, false))
			r.wantEndpoint(Endpoint)
		})
	}
	if step < 6 {
		t.Errorf("only %d steps were tried", step)
	}
}

func TestAnUnsafeChangeOfEndpointIsRefused(t *testing.T) {
	for _, c := range []struct {
		want   string
		forced bool
		setUp  func(*rig)
	}{
		{"run apilb node install on w1", true, func(r *rig) { r.create("/api/v1/nodes/w1", "{}") }},
		{"need the balancer: w2", true, func(r *rig) { r.create("/api/v1/nodes/w2", "metadata: {labels: {kubernetes.io/os: windows}}") }},
		{"Cluster API", true, func(r *rig) {
			r.create("/api/v1/nodes/w3", "metadata: {annotations: {apilb.apilb.github.io/proxy: 'yes', cluster.x-k8s.io/machine: m}}")
		}},
		{"Pinniped", true, func(r *rig) { r.create("/apis", "groups: [{name: login.concierge.pinniped.dev}]") }},
		{"no proxy that works", false, func(r *rig) { r.want(r.uninstall()) }},
		{"192.0.2.13:6443 cannot be checked", false, func(r *rig) {
			r.create(kubeSystem+"/pods/kube-apiserver-c", "metadata: {annotations: {"+advertiseAnnotation+": '192.0.2.13:6443'}}")
		}},
		{"have your CA issue it", false, func(r *rig) { must(0, os.Remove(r.path(clusterCAKey))) }},
		{"kube-system/kubeadm-config: it has no key", false, func(r *rig) { r.create(kubeSystem+"/configmaps/kubeadm-config", "data: {}") }},
	} {
		t.Run(c.want, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.behindBalancer()
				c.setUp(r)
				before := r.everything()
				_, err := r.setEndpoint(Endpoint, false)
				r.want(err, "nothing was changed", c.want)
				if r.everything() != before {
					r.t.Errorf("it did %q", r.changes)
				}
				if out, err := r.setEndpoint(Endpoint, true); (err == nil) != c.forced || c.forced && !strings.Contains(out, c.want) {
					r.t.Errorf("with --force: %s, %v", out, err)
				}
			})
		})
	}
}

func TestAWorkerFollowsTheClustersEndpoint(t *testing.T) {
	simulate(t, func(r *rig) {
		r.join(balancer)
		r.want(r.install())
		r.createSettings(balancer)
		_, err := r.setEndpoint(Endpoint, false)
		r.want(err, "nothing was changed", "each control-plane node first")
		_, err = r.setEndpoint("192.0.2.99:6443", false)
		r.want(err, "nothing was changed", "does not lead to an apiserver")

		r.createSettings(Endpoint)
		must(r.setEndpoint(Endpoint, false))
		r.wantText(r.text(kubeletConf), "server: https://"+Endpoint, "client-key: "+kubeletCert)
		r.want(r.maintain())
		r.wantRestarts()
	})
}

func TestWhatDependsOnTheOldEndpointIsNamedFirst(t *testing.T) {
	simulate(t, func(r *rig) {
		r.behindBalancer()
		r.set(func() { delete(r.serving, second) })
		const apps = "/apis/apps/v1/namespaces/n"
		r.create("/api/v1/namespaces/tigera-operator/configmaps/kubernetes-services-endpoint", "data: {KUBERNETES_SERVICE_HOST: 192.0.2.1, KUBERNETES_SERVICE_PORT: '8443'}")
		r.create(apps+"/daemonsets/cilium", "spec: {template: {spec: {containers: [{env: [{name: KUBERNETES_SERVICE_HOST, value: 192.0.2.1}]}]}}}")
		r.create(kubeSystem+"/secrets/ci", "data: {config: "+base64.StdEncoding.EncodeToString([]byte("server: https://"+balancer+"\ntoken: hunter2"))+"}")
		r.create(apps+"/deployments/unrelated", "spec: {args: [192.0.2.11, 10.192.0.2.1, 127.0.0.1]}")
		r.create(apps+"/deployments/local", "spec: {env: [{value: 127.0.0.1}, {value: '7445'}]}")
		r.create(kubeSystem+"/pods/cilium-x", "{metadata: {ownerReferences: [{kind: DaemonSet, controller: true}]}, spec: {host: 192.0.2.1}}")
		// The second run finds them too, though the cluster no longer has that endpoint.
		for range 2 {
			out := must(r.setEndpoint(Endpoint, false))
			warnings, _, _ := strings.Cut(out, "\nchange ")
			r.wantText(warnings, "ConfigMap tigera-operator/kubernetes-services-endpoint names the old endpoint, "+balancer,
				"DaemonSet n/cilium ", "Secret kube-system/ci ", "only a pod on the host's network")
			if strings.Count(out, "names the old endpoint") != 3 || strings.Contains(out, "hunter2") {
				r.t.Errorf("it said:\n%s", out)
			}
		}
		if out := must(r.setEndpoint(balancer, false)); strings.Count(out, "names the old endpoint") != 1 || !strings.Contains(out, "Deployment n/local ") {
			r.t.Errorf("on the way back, it said:\n%s", out)
		}
	})
}
