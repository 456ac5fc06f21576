package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/cli/node/redirect"
)

// Redirect renews the rule that leads a Service's address to the proxy, until ctx ends. It reads no file.
func (n Node) Redirect(ctx context.Context, service netip.AddrPort, report func(error)) error {
	return redirect.Renewer{Service: service, Report: report, ProxyReady: func(ctx context.Context) error {
		_, err := n.askProxy(ctx, "/readyz")
		return err
	}}.Run(ctx)
}

// findService notes the address to redirect, or that there is none.
func (p *pass) findService(ctx context.Context) (err error) {
	state := &p.record.Pods
	if !state.Wanted || !p.exists(kubeletConf) {
		state.Service = netip.AddrPort{}
		return nil
	}
	if !state.Service.IsValid() || p.installing || p.rechecking {
		var service netip.AddrPort
		if service, err = p.askForService(ctx); err == nil {
			state.Service = service
		} else if errors.Is(err, fs.ErrNotExist) {
			// The kubelet has yet to get its certificate.
			err = nil
		} else {
			err = fmt.Errorf("cannot read the Service default/kubernetes: %w", err)
		}
	}
	return errors.Join(err, p.checkLoop())
}

// checkLoop returns an error if the proxy would dial the address that is redirected to it.
func (p *pass) checkLoop() error {
	if service := p.record.Pods.Service; service.IsValid() && slices.Contains(p.knownServers(), service.String()) {
		return fmt.Errorf("pods are left to kube-proxy, since the proxy has the kubernetes Service, %s, among its apiservers, and would dial itself: "+
			"run apilb node install with the apiservers' own addresses", service)
	}
	return nil
}

// redirects reports whether the node should have the rule now.
func (p *pass) redirects() bool { return p.record.Pods.Service.IsValid() && p.checkLoop() == nil }

// askForService asks as the kubelet. It goes to the apiservers directly, since the proxy's flags depend on the answer.
func (p *pass) askForService(ctx context.Context) (netip.AddrPort, error) {
	own, err := p.kubeletCredentials()
	if err != nil {
		return netip.AddrPort{}, err
	}
	servers := p.knownServers()
	if len(servers) == 0 {
		return netip.AddrPort{}, errors.New("no apiserver is known")
	}
	return askAny(ctx, servers, func(ctx context.Context, server string) (netip.AddrPort, error) {
		client, err := p.client(own.at(server))
		if err != nil {
			return netip.AddrPort{}, err
		}
		service, err := client.CoreV1().Services(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{ResourceVersion: "0"})
		if err != nil {
			return netip.AddrPort{}, err
		}
		// The apiservers give it one IP family, and one port.
		for _, port := range service.Spec.Ports {
			address, _ := netip.ParseAddrPort(net.JoinHostPort(service.Spec.ClusterIP, fmt.Sprint(port.Port)))
			if redirect.ValidService(address) {
				return address, nil
			}
		}
		return netip.AddrPort{}, fmt.Errorf("it has no port on a usable cluster IP: %q", service.Spec.ClusterIP)
	})
}

// withRedirect runs changeProxy, and starts or ends the redirection around it.
func (p *pass) withRedirect(ctx context.Context, changeProxy func() error) error {
	state := &p.record.Pods
	if !p.redirects() {
		// In this order, pods hear that their connections have ended, and their next ones go to kube-proxy.
		if err := errors.Join(p.removeRule(ctx), changeProxy()); err != nil {
			return err
		}
		return p.removeAddress(ctx)
	}
	if err := changeProxy(); err != nil {
		return err
	}
	state.Begun = true
	if err := p.save(); err != nil {
		return err
	}
	flags, err := p.writeFlags(podsUnit, []string{"--service=" + state.Service.String()})
	if err != nil {
		return err
	}
	return p.start(ctx, podsUnit, flags)
}

func (p *pass) removeRule(ctx context.Context) error {
	if err := p.stop(ctx, podsUnit); err != nil || !p.record.Pods.Begun || !p.announce("delete the nftables table inet %s", redirect.Table) {
		return err
	}
	return redirect.RemoveTable(ctx, p.Run)
}

func (p *pass) removeAddress(ctx context.Context) error {
	if !p.record.Pods.Begun || !p.announce("remove the proxy's address for pods from lo") {
		return nil
	}
	if err := redirect.RemoveAddress(ctx, p.Run); err != nil {
		return err
	}
	p.record.Pods.Begun = false
	return p.save()
}

// lookAtRule returns an error unless the rule is in force.
func (p *pass) lookAtRule(ctx context.Context) (redirect.State, error) {
	state, err := redirect.Look(ctx, p.Run)
	if err == nil && !state.InForce {
		err = errors.New("the rule has lapsed")
	}
	if err != nil {
		err = fmt.Errorf("pods go through kube-proxy (%w): see journalctl -u apilb-pods", err)
	}
	return state, err
}

func (p *pass) awaitRule(ctx context.Context) error {
	return p.whileProxyStarts(ctx, func() error {
		_, err := p.lookAtRule(ctx)
		return err
	})
}
