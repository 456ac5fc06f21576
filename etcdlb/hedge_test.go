package etcdlb_test

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/etcdlb"
)

// slowMember stands for every member of a cluster whose leader has a slow disk. Reads wait for release.
type slowMember struct {
	pb.UnimplementedMaintenanceServer
	pb.UnimplementedClusterServer
	pb.UnimplementedKVServer
	members []*pb.Member
	reads   atomic.Int64
	release chan struct{}
}

func (*slowMember) Status(context.Context, *pb.StatusRequest) (*pb.StatusResponse, error) {
	return &pb.StatusResponse{Header: &pb.ResponseHeader{ClusterId: 1}, Leader: 1}, nil
}

func (m *slowMember) MemberList(context.Context, *pb.MemberListRequest) (*pb.MemberListResponse, error) {
	return &pb.MemberListResponse{Members: m.members}, nil
}

func (m *slowMember) Range(context.Context, *pb.RangeRequest) (*pb.RangeResponse, error) {
	m.reads.Add(1)
	<-m.release
	return &pb.RangeResponse{}, nil
}

func TestReadsThatAreSlowEverywhereAreNotDoubled(t *testing.T) {
	m, server := &slowMember{release: make(chan struct{})}, grpc.NewServer()
	pb.RegisterMaintenanceServer(server, m)
	pb.RegisterClusterServer(server, m)
	pb.RegisterKVServer(server, m)
	defer server.Stop()
	var listeners []net.Listener
	for id := range uint64(3) {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		listeners = append(listeners, listener)
		m.members = append(m.members, &pb.Member{ID: id + 1, Name: listener.Addr().String(), ClientURLs: []string{"http://" + listener.Addr().String()}})
	}
	for _, listener := range listeners {
		go func() { _ = server.Serve(listener) }()
	}
	client, err := etcdlb.New(t.Context(), etcdlb.Options{Endpoints: m.members[0].ClientURLs})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()

	const reads = 100
	var running sync.WaitGroup
	for range reads {
		running.Go(func() {
			if _, err := client.Get(t.Context(), "key"); err != nil {
				t.Error(err)
			}
		})
	}
	// All are overdue within an instant of each other, so the first hedge shows that they have had their chance.
	err = wait.PollUntilContextTimeout(t.Context(), 300*time.Millisecond, time.Minute, false, func(context.Context) (bool, error) { return m.reads.Load() > reads, nil })
	close(m.release)
	running.Wait()
	if err != nil || m.reads.Load() > reads*104/100+4 {
		t.Errorf("%d requests for %d reads (%v)", m.reads.Load(), reads, err)
	}
}
