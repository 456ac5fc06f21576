package node

import (
	"context"
	"fmt"
	"maps"
	"path"
	"slices"

	"github.com/apilb/apilb/internal/endpoint/address"
)

// Uninstall restores the node. Unless forced, it refuses if the node would lose the cluster.
func (n Node) Uninstall(ctx context.Context, force bool) error {
	return n.change(ctx, func(p *pass) error {
		if p.installed && !force {
			if err := p.checkWayBack(ctx); err != nil {
				return fmt.Errorf("nothing was changed: %w; or add --force", err)
			}
		}
		if err := p.stop(ctx, maintainUnit); err != nil {
			return err
		}
		p.unmarkNode(ctx)
		if err := p.moveBack(ctx); err != nil {
			return err
		}
		if err := p.removeRule(ctx); err != nil {
			return err
		}
		// The socket goes before its service, which it would start again.
		for _, unit := range []string{xdsUnit, proxySocket, proxyUnit} {
			if err := p.stop(ctx, unit); err != nil {
				return err
			}
		}
		if err := p.removeAddress(ctx); err != nil {
			return err
		}
		if err := p.restoreAll(ctx); err != nil {
			return err
		}
		for _, dir := range []string{xdsStateDir, xdsPrivateDir, stateDir, configDir} {
			if err := p.remove(dir); err != nil {
				return err
			}
		}
		p.removeEmpty([]string{path.Dir(stateDir), path.Dir(configDir)})
		return nil
	})
}

func (p *pass) restoreAll(ctx context.Context) error {
	if !p.installed {
		return nil
	}
	for _, name := range slices.Sorted(maps.Keys(p.record.Files)) {
		if err := p.restore(name); err != nil {
			return err
		}
	}
	p.removeEmpty(p.record.Folders)
	if err := p.systemctl(ctx, "daemon-reload"); err != nil || !p.record.HadProxy {
		return err
	}
	return p.systemctl(ctx, "enable", "--now", proxyUnit)
}

// checkWayBack returns nil if kubeadm's own kubeconfigs work without the proxy.
func (p *pass) checkWayBack(ctx context.Context) error {
	for _, name := range []string{kubeletConf, adminConf} {
		if !p.exists(name) {
			continue
		}
		k, err := p.readKubeconfig(name)
		if err != nil {
			return err
		}
		server, _ := address.ParseServer(k.cluster.Server)
		if server.HostPort == Endpoint || server.HostPort == "localhost:7445" {
			if p.record.HadProxy {
				continue
			}
			return fmt.Errorf("%s leads to the proxy, so the node would lose the cluster: lead the cluster to a balancer with apilb node set-endpoint, or run kubeadm reset", name)
		}
		if name == kubeletConf && p.record.Kubelet.Begun {
			if _, err := p.leaseRenewed(ctx, k); err != nil {
				return fmt.Errorf("the kubelet would go back to %s, which does not work (%w): bring that server back", name, err)
			}
		}
	}
	return nil
}
