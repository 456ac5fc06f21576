package etcdmember

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/server/health"
)

// Source follows the voting members, and closes the cluster when it ends.
func (c *Cluster) Source() discovery.Source {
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

// Unfit returns why a member with this status must not be used, or "".
func Unfit(s *pb.StatusResponse) string {
	switch {
	case s.IsLearner:
		return "it is a learner"
	case s.Leader == 0:
		return "it has no leader"
	}
	return ""
}

// Checks returns the probes for members: their own word, and a read through the quorum.
func (c *Cluster) Checks() []health.Check {
	check := func(run func(context.Context, *Conn) (health.Result, error)) func(context.Context, string) health.Result {
		return func(ctx context.Context, hostPort string) health.Result {
			conn, err := c.Conn(hostPort)
			var result health.Result
			if err == nil {
				result, err = run(ctx, conn)
			}
			switch {
			case err == nil:
				return result
			case errors.Is(err, ErrOtherCluster):
				return health.Result{Failure: ErrOtherCluster.Error(), Certain: true}
			case trust.Refused(err):
				return health.Result{Failure: "its certificate is not from etcd's CA, or lacks its address", Certain: true}
			}
			return health.FailureOf(err)
		}
	}
	return []health.Check{
		{Name: "its status", Run: check(func(ctx context.Context, conn *Conn) (health.Result, error) {
			s, err := conn.Status(ctx)
			if err != nil {
				return health.Result{}, err
			}
			return health.Result{Failure: Unfit(s), Leader: new(s.Leader == s.GetHeader().GetMemberId())}, nil
		})},
		{Name: "a linearizable read", Timed: true, Run: check(func(ctx context.Context, conn *Conn) (health.Result, error) {
			_, err := pb.NewKVClient(conn.ClientConn).Range(ctx, &pb.RangeRequest{Key: []byte("health"), CountOnly: true})
			if status.Code(err) == codes.PermissionDenied {
				// etcd asks the quorum before it checks permissions.
				err = nil
			}
			return health.Result{}, err
		})},
	}
}
