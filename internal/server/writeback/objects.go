package writeback

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

const fieldManager = "xds-server"

// reconciler lasts while this replica is the elected one.
type reconciler struct {
	client kubernetes.Interface
	// ipv6 is the Service's family, once known.
	ipv6 *bool
	// seen is the EndpointSlice's version when it was last as it should be.
	seen string
}

func (r *reconciler) reconcile(ctx context.Context, members []snapshot.Member) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	if r.ipv6 == nil {
		service, err := r.client.CoreV1().Services(metav1.NamespaceDefault).Get(ctx, discovery.SliceName, metav1.GetOptions{})
		if err != nil {
			return err
		}
		r.ipv6 = new(len(service.Spec.IPFamilies) > 0 && service.Spec.IPFamilies[0] == corev1.IPv6Protocol)
	}
	ips, port := choose(members, *r.ipv6)
	if len(ips) == 0 {
		// An empty list would cut off every pod, and the fault may be this replica's.
		return nil
	}
	if err := r.writeSlice(ctx, ips, port); err != nil {
		return err
	}
	return r.writeEndpoints(ctx, ips, port)
}

// choose returns the advertised addresses of the best members that work. The
// Service has one family and one port, so members with others are left out.
func choose(members []snapshot.Member, ipv6 bool) (ips []string, port int32) {
	members = slices.Clone(members)
	slices.SortStableFunc(members, func(a, b snapshot.Member) int { return int(a.Health) - int(b.Health) })
	best := balancer.Degraded
	for _, m := range members {
		a, err := netip.ParseAddrPort(m.Name)
		if err == nil && a.Addr().Is6() == ipv6 && m.Health <= best && (port == 0 || port == int32(a.Port())) {
			ips, port, best = append(ips, a.Addr().String()), int32(a.Port()), m.Health
		}
	}
	slices.Sort(ips)
	return ips, port
}

func (r *reconciler) writeSlice(ctx context.Context, ips []string, port int32) error {
	client := r.client.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault)
	old, err := client.Get(ctx, discovery.SliceName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		old = &discoveryv1.EndpointSlice{ObjectMeta: metav1.ObjectMeta{Name: discovery.SliceName}}
	} else if err != nil {
		return err
	}
	// What an apiserver left before it was reconfigured is ours to replace. A write since we looked is not.
	if r.seen != "" && r.seen != old.ResourceVersion && lastWriter(old.ManagedFields) == "kube-apiserver" {
		return errReconciler
	}
	next := old.DeepCopy()
	metav1.SetMetaDataLabel(&next.ObjectMeta, discoveryv1.LabelServiceName, discovery.SliceName)
	next.AddressType = discoveryv1.AddressTypeIPv4
	if *r.ipv6 {
		next.AddressType = discoveryv1.AddressTypeIPv6
	}
	next.Ports = []discoveryv1.EndpointPort{{Name: new("https"), Port: &port, Protocol: new(corev1.ProtocolTCP)}}
	next.Endpoints = nil
	for _, ip := range ips {
		next.Endpoints = append(next.Endpoints, discoveryv1.Endpoint{Addresses: []string{ip}, Conditions: discoveryv1.EndpointConditions{Ready: new(true)}})
	}
	if next, err = save(ctx, client, old, next); err == nil {
		r.seen = next.ResourceVersion
	}
	return err
}

//nolint:staticcheck // Endpoints is deprecated, but older controllers still read it.
func (r *reconciler) writeEndpoints(ctx context.Context, ips []string, port int32) error {
	client := r.client.CoreV1().Endpoints(metav1.NamespaceDefault)
	old, err := client.Get(ctx, discovery.SliceName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		old = &corev1.Endpoints{ObjectMeta: metav1.ObjectMeta{Name: discovery.SliceName}}
	} else if err != nil {
		return err
	}
	next := old.DeepCopy()
	metav1.SetMetaDataLabel(&next.ObjectMeta, discoveryv1.LabelSkipMirror, "true")
	next.Subsets = []corev1.EndpointSubset{{Ports: []corev1.EndpointPort{{Name: "https", Port: port, Protocol: corev1.ProtocolTCP}}}}
	for _, ip := range ips {
		next.Subsets[0].Addresses = append(next.Subsets[0].Addresses, corev1.EndpointAddress{IP: ip})
	}
	_, err = save(ctx, client, old, next)
	return err
}

type saver[T metav1.Object] interface {
	Create(context.Context, T, metav1.CreateOptions) (T, error)
	Update(context.Context, T, metav1.UpdateOptions) (T, error)
}

func save[T metav1.Object](ctx context.Context, client saver[T], old, next T) (T, error) {
	switch {
	case old.GetResourceVersion() == "":
		return client.Create(ctx, next, metav1.CreateOptions{FieldManager: fieldManager})
	case equality.Semantic.DeepEqual(old, next):
		return old, nil
	default:
		return client.Update(ctx, next, metav1.UpdateOptions{FieldManager: fieldManager})
	}
}

// lastWriter returns who owns the list of endpoints, which is replaced as a whole.
func lastWriter(entries []metav1.ManagedFieldsEntry) string {
	for _, e := range entries {
		if e.FieldsV1 != nil && strings.Contains(e.FieldsV1.String(), "f:endpoints") {
			return e.Manager
		}
	}
	return ""
}
