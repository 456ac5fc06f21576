package xdsclient

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/snapshot"
	"github.com/apilb/apilb/pkg/snapshot/parse"
	xdsv1 "github.com/apilb/apilb/proto/apilb/xds/v1"
)

const (
	adsMethod = "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources"
	lrsMethod = "/envoy.service.load_stats.v3.LoadReportingService/StreamLoadStats"

	// firstAnswer is how long a replica has to send endpoints. gRPC waits as long.
	firstAnswer = 15 * time.Second
	// reconsiderEvery is how often, on average, the client checks that it is on the best replica.
	reconsiderEvery = 4 * time.Second
	// rejectPause slows a server that answers each NACK with the same update.
	rejectPause = 100 * time.Millisecond
)

var errBetterReplica = errors.New("moving to another replica")

// subscription is one stream's state.
type subscription struct {
	*Client
	stream grpc.BidiStreamingClient[xdsv1.DiscoveryRequest, xdsv1.DiscoveryResponse]
	// accepted and nonces are by type.
	accepted, nonces map[string]string
	// served is true once this stream has brought the cluster's endpoints.
	served bool
}

// open starts a stream of one of Envoy's services, with our messages.
func open[Request, Response any](ctx context.Context, conn *grpc.ClientConn, method string) (grpc.BidiStreamingClient[Request, Response], error) {
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	return &grpc.GenericClientStream[Request, Response]{ClientStream: stream}, err
}

// unpack reads one of Envoy's resources into our message of that name.
func unpack(resource *anypb.Any, typeURL string, into proto.Message) error {
	if path.Base(resource.GetTypeUrl()) != path.Base(typeURL) {
		return fmt.Errorf("a resource has the type %q, not %q", resource.GetTypeUrl(), typeURL)
	}
	return proto.Unmarshal(resource.GetValue(), into)
}

// follow runs one stream to its end, and returns why it ended.
func (c *Client) follow(ctx context.Context, server bootstrap.Server) error {
	conn, err := server.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	stream, err := open[xdsv1.DiscoveryRequest, xdsv1.DiscoveryResponse](ctx, conn, adsMethod)
	if err != nil {
		return err
	}
	node := c.config.Identity.Node(c.config.Bootstrap.NodeID, "apilb")
	s := &subscription{Client: c, stream: stream, accepted: map[string]string{}, nonces: map[string]string{}}
	first := s.request(xdsproto.ClusterType)
	first.Node = node
	// A failed Send says only EOF. Recv has the reason.
	_ = stream.Send(first)
	_ = stream.Send(s.request(xdsproto.EndpointType))

	responses, ended := make(chan *xdsv1.DiscoveryResponse), make(chan error, 1)
	running.Go(func() {
		for {
			resp, err := stream.Recv()
			if err != nil {
				ended <- err
				return
			}
			select {
			case responses <- resp:
			case <-ctx.Done():
			}
		}
	})
	if c.config.Load != nil {
		running.Go(func() { c.report(ctx, conn, node) })
	}

	start := time.Now()
	reconsider := time.NewTicker(reconsiderEvery/2 + rand.N(reconsiderEvery)) //nolint:gosec // Spreads load; guards nothing.
	defer reconsider.Stop()
	for {
		select {
		case err := <-ended:
			return err
		case resp := <-responses:
			s.handle(resp)
		case <-reconsider.C:
			if !s.served {
				if time.Since(start) > firstAnswer {
					return fmt.Errorf("no valid endpoints for %q in %v", c.config.Cluster, firstAnswer)
				}
			} else if c.replicas.shouldLeave(server) {
				return errBetterReplica
			}
		}
	}
}

func (s *subscription) request(typeURL string) *xdsv1.DiscoveryRequest {
	names := []string{s.config.Cluster}
	if typeURL == xdsproto.EndpointType {
		names = append(names, snapshot.Replicas)
	}
	return &xdsv1.DiscoveryRequest{TypeUrl: typeURL, ResourceNames: names, VersionInfo: s.accepted[typeURL], ResponseNonce: s.nonces[typeURL]}
}

// handle applies a response whole and ACKs it, or applies none of it and NACKs.
func (s *subscription) handle(resp *xdsv1.DiscoveryResponse) {
	var err error
	switch resp.GetTypeUrl() {
	case xdsproto.ClusterType:
		err = s.applyClusters(resp)
	case xdsproto.EndpointType:
		err = s.applyEndpoints(resp)
	default:
		return
	}
	s.nonces[resp.GetTypeUrl()] = resp.GetNonce()
	if err == nil {
		s.accepted[resp.GetTypeUrl()] = resp.GetVersionInfo()
	}
	reply := s.request(resp.GetTypeUrl())
	if err != nil {
		reply.ErrorDetail = &xdsv1.Status{Code: int32(codes.InvalidArgument), Message: err.Error()}
		if last := s.Status().Err; last == nil || last.Error() != err.Error() {
			s.config.Log.Error(err, "Rejected an xDS update; the last good one stays", "version", resp.GetVersionInfo())
		}
		s.setStatus(func(status *Status) { status.Err = err })
		time.Sleep(rejectPause)
	}
	_ = s.stream.Send(reply) // As in follow.
}

func (s *subscription) applyClusters(resp *xdsv1.DiscoveryResponse) error {
	next := s.current
	for _, resource := range resp.GetResources() {
		cluster := &xdsv1.Cluster{}
		err := unpack(resource, xdsproto.ClusterType, cluster)
		if err == nil && cluster.GetName() == next.Name {
			next.Affinity, err = parse.Cluster(cluster)
		}
		if err != nil {
			return fmt.Errorf("cluster %q: %w", next.Name, err)
		}
	}
	if next.Affinity != s.current.Affinity {
		s.current = next
		if len(next.Members) > 0 {
			s.config.OnUpdate(next, s.replicas.learned)
		}
	}
	return nil
}

func (s *subscription) applyEndpoints(resp *xdsv1.DiscoveryResponse) error {
	next, learned := s.current, s.replicas.learned
	for _, resource := range resp.GetResources() {
		assignment := &xdsv1.ClusterLoadAssignment{}
		if err := unpack(resource, xdsproto.EndpointType, assignment); err != nil {
			return fmt.Errorf("endpoints: %w", err)
		}
		name := assignment.GetClusterName()
		members, err := parse.LoadAssignment(assignment)
		switch {
		case name != next.Name && name != snapshot.Replicas:
		case err != nil:
			return fmt.Errorf("endpoints of %q: %w", name, err)
		case name == next.Name:
			next.Members, s.served = members, true
		default:
			learned = nil
			for _, m := range members {
				learned = append(learned, m.Address)
			}
		}
	}
	s.current, s.replicas.learned = next, learned
	if !s.served {
		return nil
	}
	s.config.OnUpdate(next, learned)
	s.setStatus(func(status *Status) { status.Connected, status.Version, status.Err = true, resp.GetVersionInfo(), nil })
	return nil
}
