package node

import (
	"context"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/apilb/apilb/internal/cli/node/clusterendpoint"
)

// markNode tells the cluster that this node has the proxy, once the kubelet has shown that it works. SetEndpoint looks for that on every node.
func (p *pass) markNode(ctx context.Context) error {
	state := &p.record.Kubelet
	if state.Worked == "" || state.Marked && !p.installing || !p.announce("annotate the Node with %s", clusterendpoint.ProxyAnnotation) {
		return nil
	}
	own, err := p.kubeletCredentials()
	if err == nil {
		own, err = p.throughProxy(own)
	}
	if err == nil {
		err = p.annotateNode(ctx, own, `"`+Endpoint+`"`)
	}
	if err != nil {
		return fmt.Errorf("cannot annotate the Node yet: %w", err)
	}
	state.Marked = true
	return nil
}

// unmarkNode does what it can, since a node that has been reset, or has lost the cluster, must be able to uninstall too.
func (p *pass) unmarkNode(ctx context.Context) {
	own, err := p.kubeletCredentials()
	if err != nil || !p.installed || !p.announce("remove the Node's annotation %s", clusterendpoint.ProxyAnnotation) {
		return
	}
	_, err = askAny(ctx, p.knownServers(), func(ctx context.Context, server string) (struct{}, error) {
		return struct{}{}, p.annotateNode(ctx, own.at(server), "null")
	})
	if err != nil {
		p.Say("the annotation is left, since no apiserver took the change: remove it with kubectl annotate")
	}
}

// annotateNode takes the value as JSON.
func (p *pass) annotateNode(ctx context.Context, k kubeconfig, value string) error {
	client, name, err := p.asKubelet(k)
	if err != nil {
		return err
	}
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: %s}}}`, clusterendpoint.ProxyAnnotation, value)
	_, err = client.CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}
