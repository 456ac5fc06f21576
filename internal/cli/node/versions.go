package node

import (
	"context"
	"fmt"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
)

// versionFindings compares the kubelet with the apiservers. It has nothing to say if none answers, which other findings tell.
func (p *pass) versionFindings(ctx context.Context) []Finding {
	own, err := p.kubeletCredentials()
	if err != nil {
		return nil
	}
	servers := p.knownServers()
	kubelets, apiservers := make([]*version.Version, len(servers)), make([]*version.Version, len(servers))
	var asking sync.WaitGroup
	for i, server := range servers {
		asking.Go(func() { kubelets[i], apiservers[i] = p.askVersions(ctx, own.at(server)) })
	}
	asking.Wait()

	var kubelet *version.Version
	var older []string
	var answered int
	for i, has := range apiservers {
		if has == nil || kubelets[i] == nil {
			continue
		}
		kubelet, answered = kubelets[i], answered+1
		if has.LessThan(kubelet) {
			older = append(older, fmt.Sprintf("%s (%s)", servers[i], has))
		}
	}
	const part = "versions"
	switch len(older) {
	case 0:
		if answered == 0 {
			return nil
		}
		return []Finding{finding(part, fmt.Sprintf("the kubelet is %s, and no apiserver is older", kubelet), nil)}
	case answered:
		return []Finding{finding(part, "", fmt.Errorf("the kubelet is %s, which is newer than every apiserver that answers: %s. "+
			"The proxy uses them, but Kubernetes does not support this: upgrade the control plane, or go back to the earlier kubelet", kubelet, some(older)))}
	default:
		return []Finding{warning(part, "the kubelet is %s, so the proxy uses %s only while no newer apiserver is healthy: finish the upgrade", kubelet, some(older))}
	}
}

// askVersions returns the minor versions of a kubeconfig's kubelet and its server, or nil for one that is not known.
func (p *pass) askVersions(ctx context.Context, k kubeconfig) (kubelet, apiserver *version.Version) {
	client, name, err := p.asKubelet(k)
	if err != nil {
		return nil, nil
	}
	node, err := client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, nil
	}
	kubelet, _ = version.ParseMajorMinor(node.Status.NodeInfo.KubeletVersion)
	if info, err := client.ServerVersion(); err == nil {
		apiserver, _ = version.ParseMajorMinor(info.GitVersion)
	}
	return kubelet, apiserver
}
