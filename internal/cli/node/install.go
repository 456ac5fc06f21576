package node

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/apilb/apilb/deploy"
	"github.com/apilb/apilb/internal/cli/node/redirect"
)

// Options say what to install, and for which cluster.
type Options struct {
	// APILB, Proxy and XDSServer are the paths of the programs. Only a control-plane node needs the last.
	APILB, Proxy, XDSServer string
	// APIServers, as "host:port", replace those that the node knows.
	APIServers []string
	// Pins or CAs tell a node that has yet to join which cluster to trust.
	Pins []Pin
	CAs  []*x509.Certificate
	// Pods says whether to lead the node's pods to the proxy. Nil keeps the last choice, which at first is no.
	Pods *bool
}

// Install installs or upgrades apilb, and returns what the user should know or do next.
func (n Node) Install(ctx context.Context, o Options) (next string, err error) {
	err = n.change(ctx, func(p *pass) error {
		p.installing, p.record.Patience.Duration = true, p.Patience
		cas, err := p.prepare(ctx, o)
		if err != nil {
			return fmt.Errorf("nothing was changed: %w", err)
		}
		if err := p.installFiles(ctx, o, cas); err != nil {
			return err
		}
		// First, so that it finishes the work if this process is killed. Until then it waits for the lock.
		if err := p.start(ctx, maintainUnit, ""); err != nil {
			return err
		}
		if err := p.releaseLocalBin(o); err != nil {
			return err
		}
		if err = p.follow(ctx); err == nil && len(o.APIServers) > 0 && !p.DryRun {
			err = p.awaitReady(ctx)
		}
		if err == nil && p.redirects() && !p.DryRun {
			err = p.awaitRule(ctx)
		}
		next = p.next() + p.nextForPods()
		if others := p.otherPrograms(o.APILB); len(others) > 0 {
			next += " Another release is installed as " + some(others) + ": remove it, so that it is not run by mistake."
		}
		return err
	})
	return next, err
}

// prepare does all that can refuse an installation, and returns the cluster's CAs, if there is a cluster yet.
func (p *pass) prepare(ctx context.Context, o Options) ([]*x509.Certificate, error) {
	if !p.exists("/run/systemd/system") {
		return nil, errors.New("this machine does not run systemd: use the static pods in deploy/kubeadm")
	}
	if err := p.findLocal(); err != nil {
		return nil, err
	}
	// One that is installed already will not do, since it may not know the flags of this release.
	if info, err := os.Stat(o.Proxy); err != nil || info.IsDir() {
		return nil, fmt.Errorf("a node needs apilb-proxy, from the same release as apilb: put it beside apilb, as %s", o.Proxy)
	}
	if o.Pods != nil {
		p.record.Pods.Wanted = *o.Pods
	}
	if p.record.Pods.Wanted {
		if err := redirect.Supported(ctx, p.Run); err != nil {
			return nil, fmt.Errorf("this node cannot lead its pods to the proxy; give --pods=false, or %w", err)
		}
	}
	if _, err := os.Stat(o.XDSServer); err != nil && p.record.Local != "" && !p.exists(programDir+"/xds-server") {
		return nil, fmt.Errorf("a control-plane node needs xds-server: put it beside apilb, as %s", o.XDSServer)
	}
	if !p.installed {
		p.record.HadProxy = p.isActive(ctx, proxyUnit)
		if err := p.checkPorts(ctx); err != nil {
			return nil, err
		}
	}
	return p.findCluster(ctx, o)
}

func (p *pass) checkPorts(ctx context.Context) error {
	var needed []string
	if !p.record.HadProxy {
		needed = append(needed, Endpoint, proxyMetrics)
	}
	if p.record.Local != "" {
		needed = append(needed, net.JoinHostPort("127.0.0.1", xdsPort), xdsHealth, xdsMetrics)
	}
	for _, address := range needed {
		if conn, err := p.Dial(ctx, "tcp", address); err == nil {
			conn.Close()
			return fmt.Errorf("something listens on %s: stop it; if it is one of apilb's static pods, remove its manifest, and run this again with the apiservers' addresses", address)
		}
	}
	return nil
}

// findCluster notes the apiservers to start from, and returns their CAs.
func (p *pass) findCluster(ctx context.Context, o Options) ([]*x509.Certificate, error) {
	cas, err := p.nodeCAs()
	switch {
	case err != nil:
		return nil, err
	case len(cas) > 0 && len(o.Pins) > 0 && len(pinned(cas, o.Pins)) == 0:
		return nil, fmt.Errorf("this node's CA, %s, does not have that hash: run kubeadm reset before joining another cluster", clusterCA)
	case len(cas) > 0 && len(o.CAs) > 0 && !anyShared(cas, o.CAs):
		return nil, fmt.Errorf("this node's CA, %s, is not in that file: run kubeadm reset before joining another cluster", clusterCA)
	case len(o.APIServers) == 0 && len(o.Pins)+len(o.CAs) > 0:
		return nil, errors.New("give the address of at least one apiserver too, such as 192.0.2.11:6443")
	case len(o.APIServers) == 0:
		return cas, p.findSeeds(ctx)
	}
	p.record.APIServers = o.APIServers
	if len(cas) == 0 {
		cas = o.CAs
	}
	if len(cas) == 0 && len(o.Pins) > 0 {
		cas, err = p.fetchCAs(ctx, o.APIServers, o.Pins)
	} else {
		if len(cas) == 0 {
			if cas, err = p.readCerts(ownCA); err != nil {
				return nil, errors.New("this node does not know the cluster's CA: add --discovery-token-ca-cert-hash, as for kubeadm join, or --certificate-authority; before kubeadm init, give no address")
			}
		}
		err = p.greet(ctx, o.APIServers, cas)
	}
	if err != nil {
		return nil, fmt.Errorf("no address leads to an apiserver of the cluster:\n%w", err)
	}
	return cas, nil
}

// installFiles writes the programs and the units.
func (p *pass) installFiles(ctx context.Context, o Options, cas []*x509.Certificate) error {
	if err := errors.Join(p.save(), p.writeCAs(cas)); err != nil {
		return err
	}
	release, err := p.copyPrograms(o)
	if err != nil {
		return err
	}
	err = fs.WalkDir(deploy.Files, "systemd", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		text, _ := deploy.Files.ReadFile(name) // It has just been listed.
		return p.write(filepath.Join(unitDir, strings.TrimPrefix(name, "systemd/")), text, 0o644)
	})
	if err != nil {
		return err
	}
	if err := p.systemctl(ctx, "daemon-reload"); err != nil {
		return err
	}
	p.record.Release = release
	return p.save()
}

// awaitReady waits for the proxy to reach an apiserver. systemd starts a program that ends at once with no complaint.
func (p *pass) awaitReady(ctx context.Context) error {
	err := p.whileProxyStarts(ctx, func() error {
		_, err := p.askProxy(ctx, "/readyz")
		return err
	})
	if err != nil {
		return fmt.Errorf("the proxy is not ready (%w): see journalctl -u apilb-proxy", err)
	}
	return nil
}

func (p *pass) next() string {
	switch {
	case len(p.seeds()) == 0:
		return "There is no cluster yet. To start one here, run kubeadm init --control-plane-endpoint " + Endpoint +
			". To join one, run this again with an apiserver's address and --discovery-token-ca-cert-hash."
	case !p.exists(kubeletConf):
		return "The proxy leads to the cluster. Now run kubeadm join " + Endpoint + "."
	case p.record.Kubelet.Worked == "":
		return "The kubelet will be moved to the proxy once it runs and has registered."
	default:
		return "The kubelet reaches the cluster through the proxy."
	}
}

func (p *pass) nextForPods() string {
	switch {
	case p.redirects():
		return " Pods' new connections go to the proxy; apilb node status says whether anything is in their way."
	case p.record.Pods.Wanted:
		return " Pods will be led to the proxy once the node has joined."
	default:
		return ""
	}
}
