package fleet

import (
	"context"
	"errors"
	"strings"
	"testing"

	"google.golang.org/grpc"

	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	"github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc"
)

type replica struct {
	apilbv1grpc.UnimplementedStatusServiceServer
	status *apilbv1.GetStatusResponse
}

func (r replica) GetStatus(context.Context, *apilbv1.GetStatusRequest) (*apilbv1.GetStatusResponse, error) {
	if r.status == nil {
		return nil, errors.New("out of order")
	}
	return r.status, nil
}

func serve(t *testing.T, status *apilbv1.GetStatusResponse) string {
	hostPort, _, _ := testxds.Serve(t, func(g *grpc.Server) { apilbv1grpc.RegisterStatusServiceServer(g, replica{status: status}) })
	return hostPort
}

func TestAskCountsEachReplicaOnce(t *testing.T) {
	second := &apilbv1.GetStatusResponse{Instance: "second", ClientCount: 10, Servers: []*apilbv1.ServerStatus{{Name: "b", OpenStreams: 99}, {Name: "a", OpenStreams: 20}}}
	broken := serve(t, nil)
	first := serve(t, &apilbv1.GetStatusResponse{
		Instance: "first", ClientCount: 1, Servers: []*apilbv1.ServerStatus{{Name: "a", OpenStreams: 2}},
		Replicas: []string{serve(t, second), serve(t, second), broken},
	})
	view, err := Ask(t.Context(), bootstrap.Config{Servers: []bootstrap.Server{{Address: first}}}, 0)
	if err != nil || len(view.Replicas) != 2 {
		t.Fatalf("got %+v, %v", view, err)
	}
	if view.Status.GetClientCount() != 11 || Find(view.Status.GetServers(), "a").GetOpenStreams() != 22 || view.Replicas[0].GetClientCount() != 1 {
		t.Errorf("got the sum %v of %v", view.Status, view.Replicas)
	}
	if len(view.Unreached) != 1 || !strings.Contains(view.Unreached[0].Error(), broken) {
		t.Errorf("unreached: %v", view.Unreached)
	}
}

func TestADifferenceThatAnyReplicaSeesIsShownOnce(t *testing.T) {
	version := &apilbv1.Difference{Kind: apilbv1.DifferenceKind_DIFFERENCE_KIND_VERSION}
	credentials := &apilbv1.Difference{Kind: apilbv1.DifferenceKind_DIFFERENCE_KIND_CREDENTIALS}
	seeing := func(instance string, differences ...*apilbv1.Difference) bootstrap.Server {
		return bootstrap.Server{Address: serve(t, &apilbv1.GetStatusResponse{Instance: instance, Servers: []*apilbv1.ServerStatus{{Name: "a", Differences: differences}}})}
	}
	view, err := Ask(t.Context(), bootstrap.Config{Servers: []bootstrap.Server{seeing("first", version), seeing("second", version, credentials)}}, 0)
	if got := Find(view.Status.GetServers(), "a").GetDifferences(); err != nil || len(got) != 2 {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestAskFailsIfNoReplicaAnswers(t *testing.T) {
	_, err := Ask(t.Context(), bootstrap.Config{Servers: []bootstrap.Server{{Address: serve(t, nil)}}}, 0)
	if err == nil || !strings.Contains(err.Error(), "out of order") {
		t.Errorf("got %v", err)
	}
}

func TestAReplicaThatHasJustStartedHidesNothing(t *testing.T) {
	var servers []bootstrap.Server
	for _, status := range []*apilbv1.GetStatusResponse{
		{Instance: "new", LostServers: []*apilbv1.ServerStatus{{Name: "a"}, {Name: "b"}}},
		{Instance: "old", Servers: []*apilbv1.ServerStatus{{Name: "a"}}},
	} {
		servers = append(servers, bootstrap.Server{Address: serve(t, status)})
	}
	view, err := Ask(t.Context(), bootstrap.Config{Servers: servers}, 0)
	if got := view.Status; err != nil || len(got.GetServers()) != 1 || len(got.GetLostServers()) != 1 || got.GetLostServers()[0].GetName() != "b" {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestOneReplicaThatWithholdsItsClientsIsToldOf(t *testing.T) {
	var servers []bootstrap.Server
	for _, status := range []*apilbv1.GetStatusResponse{
		{Instance: "a", ClientCount: 1, Clients: []*apilbv1.ClientStatus{{Id: "listed"}}},
		{Instance: "b", ClientCount: 2, Restricted: true, Warnings: []string{"ask for the role"}},
		{Instance: "c", ClientCount: 4, Restricted: true, Warnings: []string{"ask for the role"}},
	} {
		servers = append(servers, bootstrap.Server{Address: serve(t, status)})
	}
	view, err := Ask(t.Context(), bootstrap.Config{Servers: servers}, 10)
	if got := view.Status; err != nil || !got.GetRestricted() || got.GetClientCount() != 7 || strings.Join(got.GetWarnings(), "|") != "ask for the role" {
		t.Errorf("got %v, %v", got, err)
	}
}
