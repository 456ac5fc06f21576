package etcdsource

import (
	"context"
	"net"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/apilb/apilb/internal/etcd/etcdmember"
)

// member has ID 1, and refuses reads as one does whose user has no role.
type member struct {
	pb.UnimplementedMaintenanceServer
	pb.UnimplementedKVServer
	leader atomic.Uint64
}

func (m *member) Status(context.Context, *pb.StatusRequest) (*pb.StatusResponse, error) {
	return &pb.StatusResponse{Header: &pb.ResponseHeader{MemberId: 1}, Leader: m.leader.Load()}, nil
}

func (*member) Range(context.Context, *pb.RangeRequest) (*pb.RangeResponse, error) {
	return nil, rpctypes.ErrGRPCPermissionDenied
}

func TestChecks(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	m, server, address := &member{}, grpc.NewServer(), listener.Addr().String()
	pb.RegisterMaintenanceServer(server, m)
	pb.RegisterKVServer(server, m)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	cluster, err := etcdmember.NewCluster(etcdmember.Config{Endpoints: []string{"http://" + address}})
	if err != nil {
		t.Fatal(err)
	}
	defer cluster.Close()
	status, read := Checks(cluster)[0].Run, Checks(cluster)[1].Run
	for leader, failure := range []string{"it has no leader", "", ""} {
		m.leader.Store(uint64(leader))
		if got := status(t.Context(), address); got.Failure != failure || *got.Leader != (leader == 1) {
			t.Errorf("with leader %d: got %+v", leader, got)
		}
	}
	if got := read(t.Context(), address); got.Failure != "" {
		t.Errorf("a read that got past the quorum gave %+v", got)
	}
	if got := status(t.Context(), "127.0.0.1:1"); got.Failure != "connection refused" || !got.Certain {
		t.Errorf("a closed port gave %+v", got)
	}
}
