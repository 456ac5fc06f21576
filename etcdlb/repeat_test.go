package etcdlb_test

import (
	"context"
	"net"
	"path"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/apilb/apilb/etcdlb"
)

// forgetfulMember leads a cluster of one. It times out on the first call of each method, and answers the rest with an empty message.
func forgetfulMember(t *testing.T) (endpoints []string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	endpoints = []string{"http://" + listener.Addr().String()}
	var called sync.Map
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		method, _ := grpc.MethodFromServerStream(stream)
		switch path.Base(method) {
		case "Status":
			return stream.SendMsg(&pb.StatusResponse{Header: &pb.ResponseHeader{ClusterId: 1, MemberId: 1}, Leader: 1})
		case "MemberList":
			return stream.SendMsg(&pb.MemberListResponse{Members: []*pb.Member{{ID: 1, Name: "only", ClientURLs: endpoints}}})
		}
		if _, again := called.LoadOrStore(method, true); !again {
			return rpctypes.ErrGRPCTimeout
		}
		return stream.SendMsg(&emptypb.Empty{})
	}))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return endpoints
}

func errorOf[V any](_ V, err error) error { return err }

func TestAWriteIsRepeatedExactlyIfClientv3WouldRepeatIt(t *testing.T) {
	plain, err := clientv3.New(clientv3.Config{Endpoints: forgetfulMember(t), Logger: zap.NewNop()})
	if err != nil {
		t.Fatal(err)
	}
	defer plain.Close()
	balanced, err := etcdlb.New(t.Context(), etcdlb.Options{Endpoints: forgetfulMember(t)})
	if err != nil {
		t.Fatal(err)
	}
	defer balanced.Close()
	for name, write := range map[string]func(context.Context, *clientv3.Client) error{
		"Grant":      func(ctx context.Context, c *clientv3.Client) error { return errorOf(c.Grant(ctx, 60)) },
		"Revoke":     func(ctx context.Context, c *clientv3.Client) error { return errorOf(c.Revoke(ctx, 1)) },
		"MoveLeader": func(ctx context.Context, c *clientv3.Client) error { return errorOf(c.MoveLeader(ctx, 1)) },
		"AlarmDisarm": func(ctx context.Context, c *clientv3.Client) error {
			return errorOf(c.AlarmDisarm(ctx, &clientv3.AlarmMember{MemberID: 1, Alarm: pb.AlarmType_NOSPACE}))
		},
		"Put":          func(ctx context.Context, c *clientv3.Client) error { return errorOf(c.Put(ctx, "k", "v")) },
		"Delete":       func(ctx context.Context, c *clientv3.Client) error { return errorOf(c.Delete(ctx, "k")) },
		"Compact":      func(ctx context.Context, c *clientv3.Client) error { return errorOf(c.Compact(ctx, 1)) },
		"MemberRemove": func(ctx context.Context, c *clientv3.Client) error { return errorOf(c.MemberRemove(ctx, 1)) },
	} {
		want, got := write(t.Context(), plain), write(t.Context(), balanced)
		if want == nil && got != nil || want != nil && !etcdlb.IsOutcomeUnknown(got) {
			t.Errorf("%s gave %v, and with clientv3 %v", name, got, want)
		}
	}
}
