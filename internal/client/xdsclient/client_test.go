package xdsclient

import (
	"context"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/snapshot"
	"github.com/apilb/apilb/pkg/snapshot/build"
	xdsv1 "github.com/apilb/apilb/proto/apilb/xds/v1"
)

func servers(addresses ...string) (config bootstrap.Config) {
	for _, hostPort := range addresses {
		config.Servers = append(config.Servers, bootstrap.Server{Address: hostPort})
	}
	return config
}

func TestTheClientFollowsUpdatesAndMovesOnWhenItsReplicaStops(t *testing.T) {
	replicas := map[string]*testxds.Server{}
	a, b := testxds.Start(t, testxds.Member("10.0.0.1:1")), testxds.Start(t, testxds.Member("10.0.0.1:1"))
	replicas[a.Address], replicas[b.Address] = a, b
	updates := make(chan string, 100)
	c := New(Config{Bootstrap: servers(a.Address, b.Address), Cluster: snapshot.APIServers, OnUpdate: func(s snapshot.Snapshot, _ []string) {
		updates <- s.Members[0].Address
	}})
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { c.Run(t.Context()) })
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	await := func(want string) {
		t.Helper()
		for got := ""; got != want; {
			select {
			case got = <-updates:
			case <-ctx.Done():
				t.Fatalf("never got %s: %+v", want, c.Status())
			}
		}
	}
	await("10.0.0.1:1")
	first := replicas[c.Status().Server]
	first.Set(testxds.Member("10.0.0.2:1"))
	await("10.0.0.2:1")
	first.Stop()
	await("10.0.0.1:1")
}

type replies struct {
	grpc.BidiStreamingClient[xdsv1.DiscoveryRequest, xdsv1.DiscoveryResponse]
	last *xdsv1.DiscoveryRequest
}

func (r *replies) Send(req *xdsv1.DiscoveryRequest) error {
	r.last = req
	return nil
}

func TestAResponseIsAppliedWholeOrNotAtAll(t *testing.T) {
	assignment := func(name, hostPort string) *endpointv3.ClusterLoadAssignment {
		return build.LoadAssignment(snapshot.Snapshot{Name: name, Members: []snapshot.Member{testxds.Member(hostPort)}})
	}
	synctest.Test(t, func(t *testing.T) {
		var applied []string
		c, stream := New(Config{Cluster: snapshot.APIServers, OnUpdate: func(s snapshot.Snapshot, replicas []string) {
			applied = append([]string{s.Members[0].Address}, replicas...)
		}}), &replies{}
		s := &subscription{Client: c, stream: stream, accepted: map[string]string{}, nonces: map[string]string{}}
		for _, step := range []struct {
			version, server, replica, accepted string
			want                               []string
		}{
			{"1", "10.0.0.1:1", "10.0.0.1:2", "1", []string{"10.0.0.1:1", "10.0.0.1:2"}},
			{"2", "10.0.0.2:1", "10.0.0.2:0", "1", []string{"10.0.0.1:1", "10.0.0.1:2"}},
			{"3", "10.0.0.3:1", "10.0.0.3:2", "3", []string{"10.0.0.3:1", "10.0.0.3:2"}},
		} {
			server, _ := anypb.New(assignment(snapshot.APIServers, step.server))
			replica, _ := anypb.New(assignment(snapshot.Replicas, step.replica))
			s.handle(&xdsv1.DiscoveryResponse{TypeUrl: xdsproto.EndpointType, VersionInfo: step.version, Nonce: "n" + step.version, Resources: []*anypb.Any{server, replica}})
			reply, rejected := stream.last, step.accepted != step.version
			if !slices.Equal(applied, step.want) || reply.GetVersionInfo() != step.accepted || reply.GetResponseNonce() != "n"+step.version ||
				(reply.GetErrorDetail() != nil) != rejected || (c.Status().Err != nil) != rejected {
				t.Errorf("version %s: applied %v, replied %v, status %+v", step.version, applied, reply, c.Status())
			}
		}
	})
}

func TestReplicasAreTriedInOrderAndAFailedOneIsAvoidedForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := New(Config{Bootstrap: servers("vip:1"), Replicas: []string{"home:1", "away:1"}, HomeHost: func() string { return "home" }}).replicas
		for _, want := range []string{"away:1", "home:1", "vip:1", "away:1"} {
			got := r.best()
			if got.Address != want {
				t.Fatalf("got %s, want %s", got.Address, want)
			}
			r.fail(got)
			time.Sleep(time.Second)
		}
		home := bootstrap.Server{Address: "home:1"}
		if r.shouldLeave(home) {
			t.Error("left for a replica that has just failed")
		}
		time.Sleep(avoidFor)
		if !r.shouldLeave(home) || r.shouldLeave(home) {
			t.Error("want one move to the better replica, and no second one soon after")
		}
	})
}

func TestAResourceOfAnotherTypeIsRefused(t *testing.T) {
	cluster, _ := anypb.New(build.Cluster(snapshot.Snapshot{Name: snapshot.Etcd}))
	for typeURL, refused := range map[string]bool{xdsproto.ClusterType: false, xdsproto.EndpointType: true} {
		err := unpack(cluster, typeURL, &xdsv1.Cluster{})
		if (err != nil) != refused {
			t.Errorf("as %s: got %v", typeURL, err)
		}
	}
}
