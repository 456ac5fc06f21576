package node

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/cert"

	"github.com/apilb/apilb/internal/cli/node/redirect"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/files/statefile"
)

// follow brings our files and services in line with kubeadm's. One part's failure does not hold up the others.
func (p *pass) follow(ctx context.Context) error {
	found := errors.Join(p.followCA(), p.findLocal(), p.findSeeds(ctx), p.findService(ctx), p.save())
	return errors.Join(found, p.runXDSServer(ctx), p.withRedirect(ctx, func() error { return p.runProxy(ctx) }),
		p.moveKubelet(ctx), p.markNode(ctx), p.save())
}

// followCA copies what the node trusts. A node that has been reset keeps the copy, and so can join again.
func (p *pass) followCA() error {
	cas, err := p.nodeCAs()
	if err != nil || len(cas) == 0 {
		return err
	}
	known, _ := p.readCerts(ownCA)
	if len(known) > 0 && !anyShared(known, cas) && p.exists(clusterCAKey) {
		// kubeadm init has made another cluster.
		p.record.APIServers = nil
		if err := p.save(); err != nil {
			return err
		}
	}
	return p.writeCAs(cas)
}

func (p *pass) writeCAs(cas []*x509.Certificate) error {
	if len(cas) == 0 {
		return nil
	}
	text, err := cert.EncodeCertificates(cas...)
	if err != nil {
		return err
	}
	return p.write(ownCA, text, 0o644)
}

// seeds are the apiservers that the proxy starts from. It learns of the others from xds-server.
func (p *pass) seeds() []string {
	if len(p.record.APIServers) == 0 && p.record.Local != "" {
		return []string{p.record.Local}
	}
	return p.record.APIServers
}

// knownServers are the apiservers that the proxy was given, and those that it has saved.
func (p *pass) knownServers() []string {
	servers := slices.Clone(p.seeds())
	if len(servers) == 0 {
		return nil
	}
	text, _ := p.read(proxyState)
	state, _, _ := statefile.Parse(text, xdsServerOf(servers[0]))
	for _, m := range state.Snapshot.Members {
		servers = append(servers, m.Address)
	}
	return slices.Compact(slices.Sorted(slices.Values(servers)))
}

// findSeeds asks the cluster, for a worker that has joined and was given no address.
func (p *pass) findSeeds(ctx context.Context) (err error) {
	if len(p.seeds()) > 0 || !p.exists(kubeletConf) || p.exists(apiserverCert) {
		return nil
	}
	if p.record.APIServers, err = p.published(ctx); err != nil {
		return fmt.Errorf("cannot find the apiservers, so give their addresses to apilb node install: %w", err)
	}
	return nil
}

// xdsServerOf returns the address of the xds-server beside an apiserver.
func xdsServerOf(apiserver string) string {
	return net.JoinHostPort(address.HostOf(apiserver), xdsPort)
}

func (p *pass) runProxy(ctx context.Context) error {
	if err := p.giveKubeletCertificate(); err != nil {
		return err
	}
	seeds := p.seeds()
	if len(seeds) == 0 || !p.exists(ownCA) {
		return nil
	}
	var xdsServers []string
	for _, seed := range seeds {
		xdsServers = append(xdsServers, xdsServerOf(seed))
	}
	if err := p.giveToProxy(); err != nil {
		return err
	}
	mounts, err := p.proxyMounts()
	if err != nil {
		return err
	}
	args := []string{
		"--apiserver-endpoints=" + strings.Join(seeds, ","), "--certificate-authority=" + proxyCA, "--state-file=" + proxyState,
		"--xds-server=" + strings.Join(xdsServers, ","), "--xds-server-name=" + xdsName,
		"--xds-ca-file=" + proxyCA, "--xds-cert-file=" + proxyClientCert, "--xds-key-file=" + proxyClientCert,
		"--serving-dir=" + servingDir, "--identity=" + ownIdentity, "--identity=" + rotatedIdentity, "--metrics-bind-address=" + proxyMetrics,
	}
	if p.redirects() {
		args = append(args, "--pod-listen="+redirect.Listener(p.record.Pods.Service).String())
	}
	flags, err := p.writeFlags(proxyUnit, args)
	if err != nil {
		return err
	}
	if (p.installing || p.record.Started[proxySocket] == "") && p.isActive(ctx, proxyUnit) && !p.isActive(ctx, proxySocket) {
		// It holds the port itself.
		if err := errors.Join(p.note(proxyUnit, ""), p.systemctl(ctx, "stop", proxyUnit)); err != nil {
			return err
		}
	}
	if err := p.start(ctx, proxySocket, ""); err != nil {
		return err
	}
	return p.start(ctx, proxyUnit, flags+mounts)
}

// whileProxyStarts repeats try until it works, and returns its last error. Only an install waits, for the proxy that it has just started.
func (p *pass) whileProxyStarts(ctx context.Context, try func() error) (err error) {
	_ = wait.PollUntilContextTimeout(ctx, time.Second, p.Patience/4, true, func(context.Context) (bool, error) {
		err = try()
		return err == nil || !p.installing, nil
	})
	return err
}

func (p *pass) runXDSServer(ctx context.Context) error {
	if p.record.Local == "" {
		p.record.Roles = ""
		return errors.Join(p.stop(ctx, xdsUnit), p.remove(xdsServingCert), p.remove(xdsClientCert), p.remove(xdsDir), p.remove(xdsStateDir), p.remove(xdsPrivateDir))
	}
	err := p.renewCertificates()
	if !p.exists(xdsServingCert) || !p.exists(xdsClientCert) {
		return err
	}
	if !p.exists(programDir + "/xds-server") {
		return errors.New("this is a control-plane node, which needs xds-server: run apilb node install from a folder that has all three programs")
	}
	return errors.Join(err, p.startXDSServer(ctx), p.grantRoles(ctx))
}

func (p *pass) startXDSServer(ctx context.Context) error {
	if err := errors.Join(p.giveToXDSServer(), p.moveXDSState(ctx)); err != nil {
		return err
	}
	flags, err := p.writeFlags(xdsUnit, []string{
		"--kubeconfig=" + xdsConf, "--listen=:" + xdsPort, "--advertise-address=" + xdsServerOf(p.record.Local),
		"--node-selector=node-role.kubernetes.io/control-plane", "--state-file=" + xdsStateDir + "/state.json",
		"--tls-cert-file=" + xdsGivenServing, "--tls-private-key-file=" + xdsGivenServing, "--client-ca-file=" + xdsCA, "--token-audience=apilb",
		"--health-probe-bind-address=" + xdsHealth, "--metrics-bind-address=" + xdsMetrics,
	})
	if err != nil {
		return err
	}
	return p.start(ctx, xdsUnit, flags)
}

// moveXDSState takes what an earlier release stored out of the proxy's folder.
func (p *pass) moveXDSState(ctx context.Context) error {
	if info, err := os.Lstat(p.path(earlierXDSStateDir)); err != nil || !info.IsDir() || p.exists(xdsStateDir) {
		return unlessMissing(err)
	}
	if err := p.stop(ctx, xdsUnit); err != nil || !p.announce("move %s to %s", earlierXDSStateDir, xdsStateDir) {
		return err
	}
	return os.Rename(p.path(earlierXDSStateDir), p.path(xdsStateDir))
}

// writeFlags writes the file from which a unit takes its flags, and returns its text.
func (p *pass) writeFlags(unit string, args []string) (string, error) {
	text := fmt.Sprintf("# apilb node writes this file. For more flags, run systemctl edit %s, and set APILB_EXTRA_ARGS.\nAPILB_ARGS=%s\n", unit, strings.Join(args, " "))
	return text, p.write("/etc/default/"+strings.TrimSuffix(unit, ".service"), []byte(text), 0o644)
}

func (p *pass) systemctl(ctx context.Context, args ...string) error {
	command := "systemctl " + strings.Join(args, " ")
	if !p.announce("%s", command) {
		return nil
	}
	if out, err := p.Systemctl(ctx, args...); err != nil {
		return fmt.Errorf("%s: %w: %s", command, err, strings.TrimSpace(out))
	}
	return nil
}

func (p *pass) isActive(ctx context.Context, unit string) bool {
	_, err := p.Systemctl(ctx, "is-active", unit)
	return err == nil
}

func (p *pass) note(unit, started string) error {
	p.record.Started[unit] = started
	return p.save()
}

// start enables a unit, and restarts it if its program or its flags have changed. A socket is never restarted.
func (p *pass) start(ctx context.Context, unit, flags string) error {
	was, want := p.record.Started[unit], digest(p.record.Release, flags)
	if was == want && !p.installing {
		return nil
	}
	if err := p.note(unit, was); err != nil {
		return err
	}
	verb := "restart"
	if was == want || unit == proxySocket {
		verb = "start"
	}
	for _, verb := range []string{"enable", verb} {
		if err := p.systemctl(ctx, verb, unit); err != nil {
			return err
		}
	}
	return p.note(unit, want)
}

// stop undoes start.
func (p *pass) stop(ctx context.Context, unit string) error {
	if _, started := p.record.Started[unit]; !started {
		return nil
	}
	// If this is cut short, the unit is neither taken for running nor forgotten.
	if err := p.note(unit, ""); err != nil {
		return err
	}
	if err := p.systemctl(ctx, "disable", "--now", unit); err != nil {
		return err
	}
	delete(p.record.Started, unit)
	return p.save()
}
