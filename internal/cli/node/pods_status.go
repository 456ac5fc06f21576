package node

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/apilb/apilb/internal/cli/node/redirect"
)

// earlyBalancers are network plugins that can translate a Service's address before netfilter sees it. Each is known by an interface that it makes.
var earlyBalancers = []struct{ device, name string }{
	{"cilium_host", "Cilium's socket balancer or its replacement for kube-proxy"},
	{"bpfin.cali", "Calico's eBPF data plane"},
	{"antrea-gw0", "Antrea's proxy"},
	{"ovn-k8s-mp0", "OVN-Kubernetes"},
}

// podFindings says whether pods are led to the proxy, and warns of what would defeat that or be changed by it.
func (p *pass) podFindings(ctx context.Context) []Finding {
	service := p.record.Pods.Service
	switch {
	case !p.record.Pods.Wanted:
		return nil
	case !p.exists(kubeletConf):
		return []Finding{finding("pods", "they will be led to the proxy once the node has joined", nil)}
	case !service.IsValid():
		return []Finding{finding("pods", "", errors.New("the kubernetes Service's address is not known yet: see journalctl -u apilb-node"))}
	case !p.redirects():
		return []Finding{finding("pods", "", p.checkLoop())}
	}
	listener := redirect.Listener(service)
	state, err := p.lookAtRule(ctx)
	findings := []Finding{finding("pods", fmt.Sprintf("new connections to %s go to the proxy, on %s", service, listener), err)}
	if len(state.Unreached) > 0 {
		findings = append(findings, warning("pods", "a firewall or a NetworkPolicy keeps %s from the proxy, so that connections fail or are late, "+
			"and then go through kube-proxy: allow TCP from pods to %s", some(state.Unreached), listener))
	}
	for _, plugin := range earlyBalancers {
		if p.exists("/sys/class/net/" + plugin.device) {
			findings = append(findings, warning("network plugin", "this node has the interface %s, and %s would take connections before the rule sees them: "+
				"use apilb inject for the pods that matter", plugin.device, plugin.name))
		}
	}
	return append(findings, p.policyFinding(ctx, listener))
}

// policyFinding names the NetworkPolicies that limit egress and do not allow the listener.
func (p *pass) policyFinding(ctx context.Context, listener netip.AddrPort) Finding {
	const part = "network policies"
	if !p.exists(adminConf) {
		return finding(part, fmt.Sprintf("a kubelet may not list them; on a control-plane node, this command names those that do not allow egress to %s", listener), nil)
	}
	policies, err := p.listPolicies(ctx)
	if err != nil {
		return warning(part, "they cannot be listed with %s: %v", adminConf, err)
	}
	var names []string
	for _, policy := range policies {
		if slices.Contains(policy.Spec.PolicyTypes, networkingv1.PolicyTypeEgress) &&
			!slices.ContainsFunc(policy.Spec.Egress, func(rule networkingv1.NetworkPolicyEgressRule) bool { return allows(rule, listener) }) {
			names = append(names, policy.Namespace+"/"+policy.Name)
		}
	}
	if len(names) == 0 {
		return finding(part, fmt.Sprintf("none denies egress to %s", listener), nil)
	}
	return warning(part, "egress to %s, which a policy sees in place of an apiserver's address, is not allowed by %s: allow it for pods that use the API. "+
		"A plugin that lets every pod reach its own node no longer keeps the others from the API", listener, some(names))
}

func (p *pass) listPolicies(ctx context.Context) ([]networkingv1.NetworkPolicy, error) {
	admin, err := p.readKubeconfig(adminConf)
	if err != nil {
		return nil, err
	}
	client, err := p.client(admin)
	if err != nil {
		return nil, err
	}
	list, err := client.NetworkingV1().NetworkPolicies(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

// allows reports whether a rule lets TCP through to an address that is no pod's.
func allows(rule networkingv1.NetworkPolicyEgressRule, to netip.AddrPort) bool {
	holds := func(cidr string) bool {
		prefix, err := netip.ParsePrefix(cidr)
		return err == nil && prefix.Contains(to.Addr())
	}
	peerMatches := func(peer networkingv1.NetworkPolicyPeer) bool {
		return peer.IPBlock != nil && holds(peer.IPBlock.CIDR) && !slices.ContainsFunc(peer.IPBlock.Except, holds)
	}
	portMatches := func(port networkingv1.NetworkPolicyPort) bool {
		switch want := int32(to.Port()); {
		case port.Protocol != nil && *port.Protocol != corev1.ProtocolTCP:
			return false
		case port.Port == nil:
			return true
		case port.EndPort != nil:
			return port.Port.IntVal <= want && want <= *port.EndPort
		default:
			return *port.Port == intstr.FromInt32(want)
		}
	}
	return (len(rule.To) == 0 || slices.ContainsFunc(rule.To, peerMatches)) && (len(rule.Ports) == 0 || slices.ContainsFunc(rule.Ports, portMatches))
}

// some lists the first few items, and counts the rest.
func some[T any](items []T) string {
	const shown = 10
	var texts []string
	for _, item := range items[:min(len(items), shown)] {
		texts = append(texts, fmt.Sprint(item))
	}
	if len(items) > shown {
		texts = append(texts, fmt.Sprintf("and %d more", len(items)-shown))
	}
	return strings.Join(texts, ", ")
}
