// Package etcdlb returns an ordinary etcd client that uses every healthy member
// of a cluster, finds the leader when a call needs it, and can reach members by
// port-forward through an apiserver.
//
// Reads are repeated or hedged on another member, watches resume on one, and a
// write that may have been applied is never sent again, unless clientv3 would
// send it again too, as it does the grant or revocation of a lease.
//
// The client follows the member list. It skips learners, and members that are
// silent, have no leader or belong to another cluster. A call waits for a quorum
// until its context ends, and the error then says why the last try failed.
package etcdlb

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"

	"github.com/go-logr/logr"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/etcd/etcdmember"
	"github.com/apilb/apilb/internal/xds/bootstrap"
)

// Options say where the cluster is. At least one of Endpoints, Selector and Bootstrap must be set.
type Options struct {
	// Endpoints are any of the members; the rest are learned from them. Each is
	// https://HOST:PORT, or portforward://NAME.NAMESPACE.TYPE:PORT where TYPE is
	// pod or service. If they are in different clusters, the majority counts.
	// Given one pod, the other members' pods are taken to be named in the same way.
	Endpoints []string

	// Selector is a label selector for etcd pods, such as "component=etcd",
	// which are reached by port-forward.
	Selector string
	// PodNamespace is that of the selected pods. The default is kube-system.
	PodNamespace string
	// PodPort is the selected pods' client port. The default is 2379.
	PodPort uint16

	// Bootstrap is the path of an xDS bootstrap file, for an xds-server that
	// publishes the etcd cluster. No environment variable stands in for it.
	Bootstrap string

	// Kubernetes is needed for port-forward. With a config from clientlb, the
	// tunnels outlive the apiserver that carries them.
	Kubernetes *rest.Config

	// TLS holds etcd's CA and the client's certificate. Without a ServerName, a
	// member is verified as its own host, or as "localhost" inside a tunnel.
	TLS *tls.Config

	// ID is the affinity key. The default is the host name and the program's name.
	ID string

	// Logger gets one line for each failover. The default is the logger of the
	// context given to New, or else klog's.
	Logger logr.Logger
}

var errOutcomeUnknown = errors.New("outcome unknown")

// IsOutcomeUnknown reports whether err ended a write whose member failed, and
// which may or may not have been applied. Read the key to learn which.
//
// False does not prove that a write was not applied: the end of the caller's
// own context comes back as it does from any etcd client.
func IsOutcomeUnknown(err error) bool { return errors.Is(err, errOutcomeUnknown) }

// New finds the members and returns a client, which the caller must close. If
// no member answers within five seconds, or eight with a Bootstrap, it fails
// with the cause for each endpoint. ctx bounds only New itself.
//
// The client authenticates by certificate only. Its Endpoints method lists the
// voting members, and SetEndpoints and Sync have no effect on where calls go.
func New(ctx context.Context, options Options) (*clientv3.Client, error) {
	r, err := newRouter(ctx, options)
	if err != nil {
		return nil, fmt.Errorf("etcdlb: %w", err)
	}
	client, err := clientv3.New(clientv3.Config{
		Context: context.WithoutCancel(ctx), Endpoints: r.endpoints(), Logger: zap.NewNop(),
		DialOptions: []grpc.DialOption{
			// Every call leaves through the router, so the client's own channel never connects.
			grpc.WithChainUnaryInterceptor(r.unary),
			grpc.WithChainStreamInterceptor(r.stream),
			grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
				<-ctx.Done()
				return nil, ctx.Err()
			}),
		},
	})
	if err != nil {
		r.close()
		return nil, fmt.Errorf("etcdlb: %w", err)
	}
	client.Maintenance = maintenance{clientv3.NewMaintenanceFromMaintenanceClient(pb.NewMaintenanceClient(client.ActiveConnection()), client)}
	client.Lease = closer{client.Lease, r}
	r.follow(client)
	return client, nil
}

func (o Options) clusterConfig() (config etcdmember.Config, xds bootstrap.Config, err error) {
	config = etcdmember.Config{Endpoints: o.Endpoints, Kubernetes: o.Kubernetes, TLS: func(string) (*tls.Config, error) {
		return cmp.Or(o.TLS, &tls.Config{MinVersion: tls.VersionTLS12}), nil
	}}
	if len(o.Endpoints) == 0 && o.Selector == "" && o.Bootstrap == "" {
		return config, xds, errors.New("nowhere to look: set Endpoints, Selector or Bootstrap")
	}
	if o.Selector != "" {
		if _, err := labels.Parse(o.Selector); err != nil {
			return config, xds, fmt.Errorf("option Selector: %w", err)
		}
		config.Pods = &etcdmember.Pods{
			Selector: o.Selector, Namespace: cmp.Or(o.PodNamespace, metav1.NamespaceSystem), Port: intstr.FromInt32(int32(cmp.Or(o.PodPort, 2379))),
		}
	}
	if o.Bootstrap != "" {
		xds, err = bootstrap.Load(o.Bootstrap)
	}
	return config, xds, err
}

func (o Options) logger(ctx context.Context) logr.Logger {
	if o.Logger.IsZero() {
		return klog.FromContext(ctx).WithName("etcdlb")
	}
	return o.Logger
}

// closer stops the router when the client is closed. Lease is the last part of
// a client that its Close reaches through an interface.
type closer struct {
	clientv3.Lease
	router *router
}

func (c closer) Close() error {
	defer c.router.close()
	return c.Lease.Close()
}
