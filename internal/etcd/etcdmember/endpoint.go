package etcdmember

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/apilb/apilb/internal/endpoint/address"
)

const forwardScheme = "portforward://"

// Endpoint is where to dial. Either HostPort or Name is set.
type Endpoint struct {
	HostPort  string
	Plaintext bool

	Name, Namespace string
	Service         bool
	Port            int
}

// ParseEndpoint reads https://HOST:PORT, HOST:PORT, http://HOST:PORT or
// portforward://NAME.NAMESPACE.TYPE:PORT.
func ParseEndpoint(text string) (Endpoint, error) {
	text = strings.TrimSpace(text)
	rest, forwarded := strings.CutPrefix(strings.ToLower(text), forwardScheme)
	if !forwarded {
		server, err := address.ParseServer(text)
		if err != nil || server.Prefix != "" || !strings.HasSuffix(strings.TrimRight(text, "/"), server.HostPort[strings.LastIndex(server.HostPort, ":"):]) {
			return Endpoint{}, errors.Join(errors.New("an etcd endpoint must be https://HOST:PORT or portforward://NAME.NAMESPACE.pod:PORT"), err)
		}
		return Endpoint{HostPort: server.HostPort, Plaintext: server.Scheme == "http"}, nil
	}
	host, digits, _ := net.SplitHostPort(strings.TrimRight(rest, "/"))
	port, _ := strconv.Atoi(digits)
	// A name may contain dots, and a namespace may not, so read from the right.
	parts := strings.Split(host, ".")
	last := len(parts) - 1
	if last < 2 || port < 1 || port > 65535 {
		return Endpoint{}, fmt.Errorf("%q is not portforward://NAME.NAMESPACE.TYPE:PORT, such as portforward://etcd-cp1.kube-system.pod:2379", text)
	}
	e := Endpoint{Name: strings.Join(parts[:last-1], "."), Namespace: parts[last-1], Service: parts[last] == "service", Port: port}
	if !e.Service && parts[last] != "pod" {
		return Endpoint{}, fmt.Errorf("%q has the type %q: use pod or service", text, parts[last])
	}
	if len(validation.IsDNS1123Subdomain(e.Name))+len(validation.IsDNS1123Label(e.Namespace)) > 0 {
		return Endpoint{}, fmt.Errorf("%q has a name or a namespace that Kubernetes does not allow", text)
	}
	return e, nil
}

// String returns the canonical address, which ParseEndpoint reads back.
func (e Endpoint) String() string {
	if e.Name == "" {
		return e.HostPort
	}
	kind := "pod"
	if e.Service {
		kind = "service"
	}
	return fmt.Sprintf("%s%s.%s.%s:%d", forwardScheme, e.Name, e.Namespace, kind, e.Port)
}

// Pods selects etcd pods.
type Pods struct {
	Namespace, Selector string
	Port                intstr.IntOrString
}

func (p Pods) list(ctx context.Context, client coreclient.CoreV1Interface) ([]Endpoint, error) {
	pods, err := client.Pods(p.Namespace).List(ctx, metav1.ListOptions{LabelSelector: p.Selector})
	if err != nil {
		return nil, fmt.Errorf("listing etcd pods: %w", err)
	}
	var endpoints []Endpoint
	for _, pod := range pods.Items {
		if port := portOf(&pod, p.Port); port != 0 {
			endpoints = append(endpoints, Endpoint{Name: pod.Name, Namespace: pod.Namespace, Port: port})
		}
	}
	if len(endpoints) == 0 {
		return nil, fmt.Errorf("no pod in namespace %s matches %q and has port %s", p.Namespace, p.Selector, p.Port.String())
	}
	return endpoints, nil
}

func portOf(pod *corev1.Pod, port intstr.IntOrString) int {
	for _, container := range pod.Spec.Containers {
		for _, p := range container.Ports {
			if port.Type == intstr.String && p.Name == port.StrVal {
				return int(p.ContainerPort)
			}
		}
	}
	return int(port.IntVal)
}

// expand returns a service's pods, since only a pod can be forwarded to.
func (e Endpoint) expand(ctx context.Context, client coreclient.CoreV1Interface) ([]Endpoint, error) {
	if !e.Service {
		return []Endpoint{e}, nil
	}
	service, err := client.Services(e.Namespace).Get(ctx, e.Name, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", e, err)
	}
	for _, p := range service.Spec.Ports {
		if int(p.Port) == e.Port && len(service.Spec.Selector) > 0 {
			return Pods{Namespace: e.Namespace, Selector: labels.Set(service.Spec.Selector).String(), Port: p.TargetPort}.list(ctx, client)
		}
	}
	return nil, fmt.Errorf("%s: the service has no such port, or no selector", e)
}
