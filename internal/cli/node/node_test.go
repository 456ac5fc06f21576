package node

import (
	"bytes"
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

// runningNodes are what an install may find.
var runningNodes = map[string]func(*rig){
	"a control-plane node": func(r *rig) { r.initialize(balancer) },
	"a worker whose pods are to use the proxy": func(r *rig) {
		r.join(balancer)
		r.options.Pods = new(true)
	},
	"a worker with a proxy of its own": func(r *rig) {
		r.join(balancer)
		r.put(unitDir+"/"+proxyUnit, []byte("an older unit"))
		r.put("/etc/default/apilb-proxy", []byte("APILB_ARGS=--listen :7445"))
		r.put("/opt/apilb", []byte("apilb 0"))
		must(0, os.Symlink("../../../opt/apilb", r.path(localBin+"/apilb")))
		r.active[proxyUnit], r.enabled[proxyUnit] = true, true
	},
}

func TestInstallAndUninstall(t *testing.T) {
	for name, setUp := range runningNodes {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				setUp(r)
				before := r.state()
				r.want(r.status(), "not installed")

				r.DryRun = true
				r.want(r.install())
				r.wantState(before)
				planned := r.changes
				r.DryRun = false
				r.want(r.install())
				r.wantKubelet(movedConf)
				r.want(r.status())
				// The kubelet's move is one line of a dry run, and three changes. The Node's annotation follows it.
				if !slices.Equal(planned[:len(planned)-2], r.changes[:len(r.changes)-4]) {
					r.t.Errorf("the dry run said %q, and the install did %q", planned, r.changes)
				}

				installed := r.state()
				r.want(r.install())
				r.wantRestarts()
				r.want(r.maintain())
				if len(r.changes) > 0 {
					r.t.Errorf("an idle pass did %q", r.changes)
				}
				r.DryRun = true
				r.want(r.uninstall())
				r.wantState(installed)

				r.DryRun = false
				for range 2 {
					r.want(r.uninstall())
					r.wantState(before)
					r.wantKubelet(kubeletConf)
				}
			})
		})
	}
}

// After a kill at any step the kubelet works, now and when it next starts, and either command finishes the job.
func TestInterruption(t *testing.T) {
	install, uninstall := func(r *rig) error { return r.install() }, (*rig).uninstall
	for name, setUp := range runningNodes {
		for _, c := range []struct {
			name                 string
			installed, reinstall bool
			interrupted          func(*rig) error
		}{{"install, install", false, true, install}, {"install, uninstall", false, false, install}, {"uninstall, install", true, true, uninstall}, {"uninstall, uninstall", true, false, uninstall}} {
			t.Run(name+"/"+c.name, func(t *testing.T) {
				t.Parallel()
				step := 0
				for more := true; more && !t.Failed(); {
					step++
					simulate(t, func(r *rig) {
						setUp(r)
						before := r.state()
						if c.installed {
							r.want(r.install())
						}
						more = r.killAt(step, func() { r.want(c.interrupted(r)) })
						r.wantKubelet(r.uses)
						running := r.uses
						r.set(r.startKubelet)
						r.wantKubelet(r.uses)
						r.set(func() { r.uses = running; r.put("/proc/7/cmdline", []byte("kubelet\x00--kubeconfig="+running+"\x00")) })
						if c.reinstall {
							r.want(r.install())
							r.wantKubelet(movedConf)
							r.want(r.status())
						}
						r.want(r.uninstall())
						r.wantState(before)
					})
				}
				if step < 20 {
					t.Errorf("only %d steps were tried", step)
				}
			})
		}
	}
}

// If the install is killed while it tries a kubeconfig that does not work, the service takes the kubelet back.
func TestInterruptionOfABadMove(t *testing.T) {
	rescued := 0
	for step, more := 1, true; more && !t.Failed(); step++ {
		simulate(t, func(r *rig) {
			r.join(balancer)
			r.allergic = true
			more = r.killAt(step, func() { r.want(r.install(), "went back") })
			if !r.kubeletWorks() {
				rescued++
			}
			if r.active[maintainUnit] {
				r.want(r.maintain(), "went back")
			}
			r.wantKubelet(kubeletConf)
			r.set(r.startKubelet)
			r.wantKubelet(kubeletConf)
		})
	}
	if rescued == 0 {
		t.Error("no kill left the kubelet in need")
	}
}

func TestGoingBack(t *testing.T) {
	simulate(t, func(r *rig) {
		r.join(balancer)
		r.allergic = true
		r.want(r.install(), "went back to "+kubeletConf, "did not renew its lease")
		r.wantKubelet(kubeletConf)
		r.want(r.status(), "kubelet: the kubelet went back")
		r.want(r.maintain(), "went back")
		r.wantRestarts()

		ctx, cancel := context.WithTimeout(r.t.Context(), 10*time.Second)
		defer cancel()
		_, err := r.Install(ctx, r.options)
		r.want(err, "lease")
		r.wantKubelet(kubeletConf)

		r.set(func() { r.allergic, r.deaf = false, true })
		r.want(r.install(), "$KUBELET_KUBECONFIG_ARGS")
		r.set(func() { r.deaf, r.up[first], r.up[second] = false, false, false })
		r.want(r.install(), "stays on "+kubeletConf)
		r.wantRestarts()
		r.set(func() { r.up[first] = true })
		r.want(r.install())
		r.wantKubelet(movedConf)
	})
}

func TestJoining(t *testing.T) {
	simulate(t, func(r *rig) {
		blank := r.state()
		r.up[first] = false
		r.options.Pins = append(newAuthority().pins(), r.ca.pins()...)
		r.want(r.install(first, second))
		r.want(r.status())
		if r.text(ownCA) != string(r.ca.text) || r.text(clusterCA) != "" || !r.active[proxySocket] {
			r.t.Fatalf("want the proxy running on a CA of its own, after %q", r.changes)
		}
		// A reset undoes the move, and leaves the proxy for the next join.
		for range 2 {
			r.join(Endpoint)
			r.wantKubelet(kubeletConf)
			r.want(r.maintain())
			r.wantKubelet(movedConf)
			r.wantRestarts(kubeletUnit)
			r.want(r.uninstall(), "nothing was changed", "kubeadm reset")
			r.reset()
			r.want(r.maintain())
			r.wantRestarts(proxyUnit)
		}
		r.want(r.uninstall())
		must(0, os.Remove(r.path("/proc/7/cmdline")))
		r.wantState(blank)
	})
}

func TestJoiningWithoutAnonymousDiscovery(t *testing.T) {
	simulate(t, func(r *rig) {
		r.options.CAs, r.closed = []*x509.Certificate{r.ca.cert}, true
		r.want(r.install(first))
		r.join(Endpoint)
		r.want(r.maintain())
		r.wantKubelet(movedConf)
	})
}

func TestAKubeletWhoseUnitIsNotKubeadmsIsNotRestarted(t *testing.T) {
	simulate(t, func(r *rig) {
		r.join(balancer)
		r.deaf, r.otherUnit = true, true
		r.want(r.install(), "$KUBELET_KUBECONFIG_ARGS", "systemctl edit kubelet")
		r.wantRestarts(maintainUnit, proxyUnit)
		r.want(r.status(), "systemctl edit kubelet")
	})
}

func TestAProxyThatEndsAtOnceFailsTheInstall(t *testing.T) {
	simulate(t, func(r *rig) {
		r.Systemctl = func(ctx context.Context, args ...string) (string, error) {
			defer r.set(func() { r.active[proxyUnit] = false })
			return r.systemctl(ctx, args...)
		}
		r.options.Pins = r.ca.pins()
		r.want(r.install(first), "the proxy is not ready", "journalctl -u apilb-proxy")
	})
}

func TestRefusalsChangeNothing(t *testing.T) {
	for _, c := range []struct {
		want    string
		servers []string
		setUp   func(*rig)
	}{
		{"add --discovery-token-ca-cert-hash", []string{first}, func(*rig) {}},
		{"give the address", nil, func(r *rig) { r.options.Pins = r.ca.pins() }},
		{"its CA does not have that hash", []string{first}, func(r *rig) { r.options.Pins = newAuthority().pins() }},
		// A server that only repeats the cluster's public CA.
		{"unknown authority", []string{first}, func(r *rig) { r.advertised = newAuthority(); r.options.Pins = r.advertised.pins() }},
		{"give --certificate-authority", []string{first}, func(r *rig) { r.options.Pins, r.closed = r.ca.pins(), true }},
		{"unknown authority", []string{first}, func(r *rig) { r.options.CAs = []*x509.Certificate{newAuthority().cert} }},
		{"is not in that file", []string{first}, func(r *rig) { r.join(balancer); r.options.CAs = []*x509.Certificate{newAuthority().cert} }},
		{"connection refused", []string{"192.0.2.99:6443"}, func(r *rig) { r.join(balancer) }},
		{"before joining another cluster", []string{first}, func(r *rig) { r.join(balancer); r.options.Pins = newAuthority().pins() }},
		{"give their addresses", nil, func(r *rig) { r.join("192.0.2.99:6443") }},
		{"not a kubeconfig", nil, func(r *rig) { r.put(kubeletConf, []byte("current-context: none")) }},
		{"something listens on " + Endpoint, nil, func(r *rig) { r.up[Endpoint] = true }},
		{"something listens on " + proxyMetrics, nil, func(r *rig) { r.up[proxyMetrics] = true }},
		{"something listens on " + xdsMetrics, nil, func(r *rig) { r.initialize(balancer); r.up[xdsMetrics] = true }},
		{"needs xds-server", nil, func(r *rig) { r.initialize(balancer); r.options.XDSServer += "-missing" }},
		{"needs apilb-proxy", nil, func(r *rig) { r.join(balancer); r.options.Proxy += "-missing" }},
		{"install nftables", nil, func(r *rig) { r.join(balancer); r.options.Pods, r.noNFT = new(true), true }},
		{"is damaged: restore", nil, func(r *rig) {
			r.put(recordFile, []byte(`{"version": 2, "pods": {"service": "[fd00::1%a; flush ruleset]:443"}}`))
		}},
		{"does not run systemd", nil, func(r *rig) { must(0, os.Remove(r.path("/run/systemd/system"))) }},
		{"is damaged", nil, func(r *rig) { r.put(recordFile, []byte(`{"files": null}`)) }},
		{"from a later apilb", nil, func(r *rig) { r.put(recordFile, []byte(`{"version": 3}`)) }},
	} {
		t.Run(c.want, func(t *testing.T) {
			simulate(t, func(r *rig) {
				c.setUp(r)
				before := r.state()
				r.want(r.install(c.servers...), c.want)
				r.wantState(before)
			})
		})
	}
}

func TestUninstallNeedsAWayBack(t *testing.T) {
	simulate(t, func(r *rig) {
		r.join(balancer)
		before := r.state()
		r.want(r.install())
		r.set(func() { r.up[balancer] = false })
		r.want(r.uninstall(), "nothing was changed", "does not work", "--force")
		r.wantKubelet(movedConf)
		r.want(r.Uninstall(r.t.Context(), true))
		r.wantState(before)
	})
}

func TestFirstNode(t *testing.T) {
	simulate(t, func(r *rig) {
		// It was once a worker of another cluster.
		r.join(balancer)
		r.want(r.install(second))
		r.reset()
		r.set(func() { r.ca = newAuthority() })

		r.initialize(Endpoint)
		r.want(r.maintain())
		r.wantRestarts(xdsUnit, proxyUnit, kubeletUnit)
		r.want(r.status())
		if flags := r.text("/etc/default/apilb-proxy"); !strings.Contains(flags, "--apiserver-endpoints="+first+" ") {
			r.t.Errorf("the proxy's flags are %s", flags)
		}
		if !slices.Contains(r.applied, "/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas/apilb-node-probe") {
			r.t.Errorf("applied %q", r.applied)
		}

		// An upgrade takes the manifest away for a moment, and may give kubelet.conf another server.
		must(0, os.Remove(r.path(apiserverManifest)))
		r.put(kubeletConf, []byte(strings.Replace(r.text(kubeletConf), first, Endpoint, 1)))
		r.want(r.maintain())
		if len(r.changes) > 0 {
			r.t.Errorf("after an upgrade, did %q", r.changes)
		}

		r.put("/download/apilb", []byte("apilb 2"))
		r.want(r.install())
		r.wantRestarts(maintainUnit, xdsUnit, proxyUnit)

		r.reset()
		r.want(r.maintain())
		if r.active[xdsUnit] || r.text(xdsServingCert) != "" {
			r.t.Error("xds-server outlived the reset")
		}
	})
}

func TestCertificatesRenew(t *testing.T) {
	simulate(t, func(r *rig) {
		r.initialize(Endpoint)
		r.want(r.install())
		after := func(what string, renews bool, from *authority) {
			r.t.Helper()
			was := r.text(xdsServingCert) + r.text(xdsClientCert)
			r.want(r.maintain())
			r.wantRestarts()
			if changed := r.text(xdsServingCert)+r.text(xdsClientCert) != was; changed != renews {
				r.t.Fatalf("after %s, renewed: %t", what, changed)
			}
			for _, c := range ownCertificates {
				_, err := must(r.look()).verifyOwn(c, must(cert.ParseCertsPEM(from.text)))
				r.want(err)
				if r.text(xdsDir+"/"+path.Base(c.file)) != r.text(c.file) {
					r.t.Errorf("after %s, xds-server was not given %s", what, c.file)
				}
			}
		}
		old, next := r.ca, newAuthority()
		time.Sleep(44 * day)
		after("44 days", false, old)
		time.Sleep(2 * day)
		after("46 days", true, old)
		time.Sleep(200 * day)
		r.want(r.status(), "xds-server: ", "expired")
		after("months switched off", true, old)

		r.put(clusterCA, slices.Concat(old.text, next.text))
		r.put(clusterCAKey, must(keyutil.MarshalPrivateKeyToPEM(next.key)))
		after("a new CA arrives", false, old)
		if r.text(proxyCA) != r.text(clusterCA) || r.text(xdsCA) != r.text(clusterCA) {
			r.t.Error("the services were not given the new CA")
		}
		r.put(apiserverCert, next.sign("kube-apiserver"))
		after("the apiserver moves to it", true, next)

		must(0, os.Remove(r.path(clusterCAKey)))
		after("the key is taken away", false, next)
		time.Sleep(46 * day)
		r.want(r.maintain(), "cannot make "+xdsServingCert, "external CA")
	})
}

func TestALostNodeSaysWhatItNeeds(t *testing.T) {
	simulate(t, func(r *rig) {
		r.join(balancer)
		r.want(r.install(first))
		r.put(proxyState, fmt.Appendf(nil, `{"version": 1, "owner": "192.0.2.11:18000", "members": [{"name": %q, "address": %[1]q}]}`, second))
		r.set(func() { r.up[first] = false })
		r.want(r.status())

		r.set(func() { r.up[second] = false })
		const needs = "none of " + first + ", " + second + " answers: if they have been replaced, run apilb node install with the address"
		r.want(r.status(), needs)
		r.want(r.maintain(), needs)
		r.set(func() { r.up[second] = true })
		r.want(r.install(second))
		r.wantRestarts(proxyUnit)

		old := r.ca
		r.set(func() { r.ca = newAuthority() })
		r.want(r.status(), "If the cluster has a new CA")
		r.set(func() { r.ca = old })

		time.Sleep(366 * day)
		r.want(r.status(), "certificate expired on 2000-12-31", "join again")
		r.want(r.maintain(), "certificate expired")
		r.set(r.startKubelet)
		r.wantKubelet(kubeletConf)
	})
}

func TestFilesAsEditorsSaveThem(t *testing.T) {
	simulate(t, func(r *rig) {
		r.initialize(balancer)
		for _, name := range []string{kubeletConf, adminConf, apiserverManifest, clusterCA, clusterCAKey} {
			r.put(name, []byte("\ufeff"+strings.ReplaceAll(r.text(name), "\n", "\r\n")))
		}
		r.want(r.install())
		r.want(r.status())
		r.wantKubelet(movedConf)
	})
}

func TestParsePin(t *testing.T) {
	digits := strings.Repeat("ab", 32)
	if pin, err := ParsePin(" SHA256:" + strings.ToUpper(digits) + "\r"); err != nil || pin[31] != 0xab {
		t.Errorf("got %x, %v", pin, err)
	}
	for _, text := range []string{"", digits, "sha256:ab", "sha256:" + digits + "ab", "abcdef.0123456789abcdef"} {
		if _, err := ParsePin(text); err == nil || strings.Contains(err.Error(), "0123") {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestEachVersionOpensWhole(t *testing.T) {
	for version := 1; version <= recordVersion; version++ {
		simulate(t, func(r *rig) {
			text := must(os.ReadFile(fmt.Sprintf("testdata/version%d.json", version)))
			r.put(recordFile, text)
			r.want(must(r.look()).save())
			var got, want bytes.Buffer
			must(0, errors.Join(json.Compact(&got, []byte(r.text(recordFile))), json.Compact(&want, text)))
			if got.String() != want.String() {
				r.t.Errorf("got %s, want %s", &got, &want)
			}
		})
	}
}
