package reach

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"github.com/go-logr/logr"
	"google.golang.org/grpc"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/front"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/files/statefile"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/program/quickest"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/server/health"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/snapshot"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	"github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc"
)

const (
	// relearnEvery is the most often that a user's commands read the EndpointSlice.
	relearnEvery = 10 * time.Minute
	// learnTimeout bounds one attempt to learn the members, and so what it can add to a command's time.
	learnTimeout = 2 * time.Second
	// maxStatus has room for the most clients and changes, all with the longest names.
	maxStatus = 32 << 20
)

var errMayNotLearn = errors.New("you may not read the EndpointSlice default/kubernetes, which lists the other apiservers; " +
	"an administrator can allow that with kubectl apply -k deploy/overlays/users")

// memory is a cluster's members, in a state file in the user's cache folder. The zero value keeps nothing.
type memory struct{ path, owner, hostPort string }

func memoryOf(origin trust.Origin) memory {
	path, _ := statefile.DefaultPath("members", origin.String()) // With no home, there is no memory.
	return memory{path, origin.String(), origin.HostPort}
}

// store logs nothing: the file is a cache that the user never asked for.
func (m memory) store() *statefile.Store { return statefile.New(m.path, m.owner, logr.Discard()) }

func (m memory) members() []snapshot.Member { return m.store().Load().Snapshot.Members }

// learned is members without the entry that only says that there was nothing to learn.
func (m memory) learned() []snapshot.Member {
	members := m.members()
	if len(members) == 1 && members[0].Address == m.hostPort {
		return nil
	}
	return members
}

func (m memory) due() bool {
	info, err := os.Stat(m.path)
	return err != nil || time.Since(info.ModTime()).Abs() >= relearnEvery
}

func (m memory) save(members []snapshot.Member) {
	store := m.store()
	state := store.Load()
	state.Snapshot.Members = members
	store.Save(state)
	// With its context ended, it writes once.
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	store.Run(ctx)
}

// Recall returns a cluster's members without asking an apiserver: from an
// xds-server if one answers, or else as this user's commands last learned them.
// It returns none without evidence that the server is an apiserver, unless the cluster's own extension names the xds-server.
func Recall(ctx context.Context, cluster kubeconfig.Resolved, server front.Server) []snapshot.Member {
	members := Ask(ctx, server.XDS)
	if len(members) == 0 {
		members = memoryOf(server.Origin).learned()
	}
	if cluster.XDSBootstrap == "" && evidenceOf(cluster, server).check(ctx, members) != nil {
		return nil
	}
	return members
}

// Ask returns the members that the quickest xds-server knows, or none.
func Ask(ctx context.Context, xds bootstrap.Config) (members []snapshot.Member) {
	status, _ := quickest.Answer(ctx, learnTimeout, xds.Servers, func(ctx context.Context, server bootstrap.Server) (*apilbv1.GetStatusResponse, error) {
		status, err := Status(ctx, server, &apilbv1.GetStatusRequest{})
		if err == nil && len(status.GetServers()) == 0 {
			err = errors.New("it knows no apiserver yet")
		}
		return status, err
	})
	for _, s := range status.GetServers() {
		m := memberAt(s.GetName())
		m.Address = s.GetAddress()
		members = append(members, m)
	}
	return members
}

// Status asks one xds-server, on a connection of its own.
func Status(ctx context.Context, server bootstrap.Server, req *apilbv1.GetStatusRequest) (*apilbv1.GetStatusResponse, error) {
	conn, err := server.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return apilbv1grpc.NewStatusServiceClient(conn).GetStatus(ctx, req, grpc.MaxCallRecvMsgSize(maxStatus))
}

// isOurs reports whether members are this cluster's and can be reached from here:
// one is the kubeconfig's own server, or proves itself by the kubeconfig's CA.
func (c *Cluster) isOurs(ctx context.Context, members []snapshot.Member) bool {
	if len(members) == 0 {
		return false
	}
	if slices.ContainsFunc(members, func(m snapshot.Member) bool { return c.config.AddressMap.Apply(m.Address) == c.origin.HostPort }) {
		return true
	}
	// The handshake is the proof, and no credential plugin should run for it.
	direct, err := health.NewDirect(rest.AnonymousClientConfig(c.config.Cluster.Config))
	if err != nil {
		return false
	}
	_, err = quickest.Answer(ctx, learnTimeout, members, func(ctx context.Context, m snapshot.Member) (health.Result, error) {
		return direct.Ask(ctx, c.config.AddressMap.Apply(m.Address), detector.Live)
	})
	return err == nil
}

// learn keeps the memory current from the EndpointSlice, while no xds-server does. It asks only
// after the caller has, so that a command which never uses the cluster needs no credentials.
func (c *Cluster) learn(ctx context.Context) {
	select {
	case <-c.used:
	case <-ctx.Done():
	}
	select {
	case <-c.used:
	default:
		return
	}
	for c.memory.path != "" {
		if !c.client.Feed.Status().Connected && c.memory.due() {
			// A short command would otherwise end before it had learned anything.
			c.learnOnce(context.WithoutCancel(ctx))
			c.reserve(context.WithoutCancel(ctx), c.memory.learned())
		}
		// A later command may name no xds-server, and find the server down.
		_ = c.evidence.check(ctx, c.memory.learned())
		select {
		case <-time.After(relearnEvery):
		case <-ctx.Done():
			return
		}
	}
}

func (c *Cluster) learnOnce(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, learnTimeout)
	defer cancel()
	clientset, err := kubernetes.NewForConfig(c.Config())
	if err != nil {
		return
	}
	published, err := discovery.Published(ctx, clientset)
	if err != nil && !apierrors.IsForbidden(err) && !apierrors.IsNotFound(err) && !errors.Is(err, discovery.ErrNoEndpoints) {
		return
	}
	if apierrors.IsForbidden(err) && !c.config.Quiet && c.client.Pool.Len() == 1 && c.evidence.firstWarning(ctx) {
		c.config.Log.Error(errMayNotLearn, "No failover from "+c.origin.HostPort)
	}
	var members []snapshot.Member
	for _, m := range published {
		members = append(members, memberAt(m.Address))
	}
	if !c.isOurs(ctx, members) {
		members = nil
	}
	members = append(members, Absent(c.memory.members(), members, func(m snapshot.Member) string { return m.Name })...)
	if len(members) == 0 {
		// That there was nothing to learn is worth remembering too.
		members = []snapshot.Member{memberAt(c.origin.HostPort)}
	}
	c.memory.save(members)
}

// Absent returns the earlier servers that may only be restarting: those that are not
// among the present ones, unless as many new ones have come to take their places.
func Absent[T any](earlier, present []T, key func(T) string) []T {
	if len(present) >= len(earlier) {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(earlier), func(old T) bool {
		return slices.ContainsFunc(present, func(s T) bool { return key(s) == key(old) })
	})
}
