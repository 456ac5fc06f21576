package xdsserver

import (
	"slices"
	"strconv"
	"strings"
	"sync"

	adsv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/snapshot"
	"github.com/apilb/apilb/pkg/snapshot/build"
)

// kind indexes the resource types, in the order in which a client needs them.
type kind uint8

const (
	clusterKind kind = iota
	endpointKind
	listenerKind
	kinds
)

var (
	typeURLs     = [kinds]string{xdsproto.ClusterType, xdsproto.EndpointType, xdsproto.ListenerType}
	clusterNames = [...]string{snapshot.APIServers, snapshot.Etcd, snapshot.Replicas}
)

// versions has one entry for each cluster. An empty one stands for no resource.
type versions [len(clusterNames)]string

func clusterIndex(name string) int { return slices.Index(clusterNames[:], name) }

// state is what is being served. Only its caches change.
type state struct {
	generation uint64
	clusters   [len(clusterNames)]*cluster

	mu        sync.RWMutex
	responses map[responseKey]*response
}

type cluster struct {
	snapshot  snapshot.Snapshot
	resources [kinds]xdsproto.Resource
	// sidecars holds a xdsproto.Resource for each Key of a build.Sidecar.
	sidecars sync.Map
}

func encodeCluster(snap snapshot.Snapshot) (*cluster, error) {
	c := &cluster{snapshot: snap}
	for k, message := range [kinds]proto.Message{build.Cluster(snap), build.LoadAssignment(snap), build.Listener(snap)} {
		var err error
		if c.resources[k], err = xdsproto.Encode(message); err != nil {
			return nil, err
		}
	}
	return c, nil
}

func (c *cluster) same(other *cluster) bool {
	return c != nil && slices.EqualFunc(c.resources[:], other.resources[:], func(a, b xdsproto.Resource) bool { return a.Version == b.Version })
}

// resource returns what a client should have of one type.
func (c *cluster) resource(k kind, client xdsnode.Identity) (xdsproto.Resource, error) {
	if k != endpointKind || client.Kind != xdsnode.KindEnvoy {
		return c.resources[k], nil
	}
	sidecar := build.ForSidecar(c.snapshot, client.Client, client.Effective(c.snapshot.Affinity))
	if cached, found := c.sidecars.Load(sidecar.Key()); found {
		return cached.(xdsproto.Resource), nil
	}
	resource, err := xdsproto.Encode(sidecar.LoadAssignment())
	if err == nil {
		c.sidecars.Store(sidecar.Key(), resource)
	}
	return resource, err
}

type responseKey struct {
	kind     kind
	delta    bool
	versions versions
}

// response is shared by all the streams that need the same resources.
type response struct {
	nonce   string
	encoded mem.BufferSlice
}

// response returns the encoded response for the resources that the key names.
func (s *state) response(key responseKey, resources *[len(clusterNames)]xdsproto.Resource) (*response, error) {
	s.mu.RLock()
	r := s.responses[key]
	s.mu.RUnlock()
	if r != nil {
		return r, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if r := s.responses[key]; r != nil {
		return r, nil
	}
	// A nonce need only tell one stream's responses apart.
	r = &response{nonce: strconv.FormatUint(s.generation, 36) + "." + strconv.Itoa(len(s.responses))}
	version := strings.Join(slices.DeleteFunc(slices.Clone(key.versions[:]), func(v string) bool { return v == "" }), "+")
	whole := &adsv3.DiscoveryResponse{TypeUrl: typeURLs[key.kind], VersionInfo: version, Nonce: r.nonce}
	delta := &adsv3.DeltaDiscoveryResponse{TypeUrl: typeURLs[key.kind], SystemVersionInfo: version, Nonce: r.nonce}
	for i, resource := range resources {
		if key.versions[i] != "" {
			whole.Resources = append(whole.Resources, resource.Body)
			delta.Resources = append(delta.Resources, &adsv3.Resource{Name: clusterNames[i], Version: resource.Version, Resource: resource.Body})
		}
	}
	var message proto.Message = whole
	if key.delta {
		message = delta
	}
	data, err := proto.Marshal(message)
	if err != nil {
		return nil, err
	}
	// Freeing a SliceBuffer does nothing, so gRPC cannot recycle what is shared.
	r.encoded = mem.BufferSlice{mem.SliceBuffer(data)}
	if s.responses == nil {
		s.responses = map[responseKey]*response{}
	}
	s.responses[key] = r
	return r, nil
}
