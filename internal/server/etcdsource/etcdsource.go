// Package etcdsource finds and probes etcd's members for the control plane.
package etcdsource

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/etcd/etcdmember"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/server/health"
)

// Source follows the voting members, and closes the cluster when it ends.
func Source(c *etcdmember.Cluster) discovery.Source {
	poll := discovery.Poll(func(ctx context.Context) ([]discovery.Member, error) {
		voters, err := c.Refresh(ctx)
		if err != nil {
			return nil, err
		}
		var members []discovery.Member
		for _, m := range voters {
			// Where this process reaches a member may be loopback.
			if m.Advertised != "" {
				members = append(members, discovery.Member{Address: m.Advertised, Node: m.Name})
			}
		}
		return discovery.NewResolver("").Resolve(ctx, members)
	})
	return func(ctx context.Context, update func([]discovery.Member)) {
		defer c.Close()
		poll(ctx, update)
	}
}

// Checks returns the probes for members: their own word, and a read through the quorum.
func Checks(c *etcdmember.Cluster) []health.Check {
	check := func(run func(context.Context, *etcdmember.Conn) (health.Result, error)) func(context.Context, string) health.Result {
		return func(ctx context.Context, hostPort string) health.Result {
			conn, err := c.Conn(hostPort)
			var result health.Result
			if err == nil {
				result, err = run(ctx, conn)
			}
			switch {
			case err == nil:
				return result
			case errors.Is(err, etcdmember.ErrOtherCluster):
				return health.Result{Failure: etcdmember.ErrOtherCluster.Error(), Certain: true}
			case trust.BadCertificate(err):
				return health.Result{Failure: "its certificate is not from etcd's CA, or lacks its address", Certain: true}
			}
			return health.FailureOf(err)
		}
	}
	return []health.Check{
		{Name: "its status", Run: check(func(ctx context.Context, conn *etcdmember.Conn) (health.Result, error) {
			s, err := conn.Status(ctx)
			if err != nil {
				return health.Result{}, err
			}
			return health.Result{Failure: etcdmember.Unfit(s), Leader: new(s.Leader == s.GetHeader().GetMemberId())}, nil
		})},
		{Name: "a linearizable read", Timed: true, Run: check(func(ctx context.Context, conn *etcdmember.Conn) (health.Result, error) {
			_, err := pb.NewKVClient(conn.ClientConn).Range(ctx, &pb.RangeRequest{Key: []byte("health"), CountOnly: true})
			if status.Code(err) == codes.PermissionDenied {
				// etcd asks the quorum before it checks permissions.
				err = nil
			}
			return health.Result{}, err
		})},
	}
}
