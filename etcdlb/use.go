package etcdlb

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/etcd/etcdmember"
)

// connectTimeout is how long a call waits for one member's connection.
const connectTimeout = 2 * time.Second

var errMemberDown = errors.New("the member is down or cut off from the quorum")

// use is one call on one member. It is the member's user in the pool until end.
type use struct {
	cluster *etcdmember.Cluster
	address string
	// server is nil for a member that the pool does not know, such as a learner.
	server *pool.Server
	conn   *etcdmember.Conn
	// leaveAt is the action at which the use gives up, or Keep for never.
	leaveAt detector.Action
	ctx     context.Context
	cancel  context.CancelCauseFunc
	release func()
}

func (r *router) begin(ctx context.Context, address string, limit time.Duration, leaveAt detector.Action) (*use, error) {
	conn, err := r.cluster.Conn(address)
	if err != nil {
		return nil, err
	}
	u := &use{cluster: r.cluster, address: address, conn: conn, leaveAt: leaveAt, release: conn.Hold(leaveAt == detector.Keep)}
	u.ctx, u.cancel = context.WithCancelCause(ctx)
	u.server = r.pool.Pick(pool.Choice{Skip: func(s *pool.Server) bool { return s.Target().HostPort != address }})
	if u.server != nil {
		u.server.Begin(u, limit)
	}
	return u, nil
}

func (u *use) end() {
	u.release()
	u.cancel(nil)
	if u.server != nil {
		u.server.End(u)
	}
}

// connect returns nil once the member can be called. After an error, nothing has been sent.
func (u *use) connect() error {
	ctx, cancel := context.WithTimeout(u.ctx, connectTimeout)
	defer cancel()
	err := u.conn.Connect(ctx)
	if err != nil {
		u.report(faultOf(err, true), err)
	}
	return err
}

func (u *use) report(fault detector.Fault, err error) {
	if u.server != nil && u.ctx.Err() == nil {
		u.server.Failed(fault, err.Error())
	}
}

// finish tells the pool how a call ended, and reports whether the member, and
// not the request, was at fault.
func (u *use) finish(err error) (memberFault bool) {
	switch {
	case err != nil && errors.Is(context.Cause(u.ctx), errMemberDown):
		return true
	case errors.Is(rpctypes.Error(err), rpctypes.ErrNoLeader):
		u.report(detector.Unready, err)
		return true
	case refusedUnseen(err) || brokeOff(err):
		u.report(detector.Silent, err)
		return true
	case u.server != nil && u.ctx.Err() == nil:
		u.server.Served(true)
	}
	return false
}

// brokeOff reports the errors of a member that failed or stopped while it had the request.
func brokeOff(err error) bool {
	if errors.Is(rpctypes.Error(err), rpctypes.ErrUnhealthy) {
		// Despite its code, this is a working member's refusal of a change of membership.
		return false
	}
	// etcd gives raft's errors no code.
	return status.Code(err) == codes.Unavailable || status.Convert(err).Message() == "raft: stopped"
}

// refusedUnseen reports the errors that etcd gives before a request has entered its log.
func refusedUnseen(err error) bool {
	if status.Convert(err).Message() == "raft proposal dropped" {
		// As while leadership is being moved.
		return true
	}
	err = rpctypes.Error(err)
	return errors.Is(err, rpctypes.ErrNoLeader) || errors.Is(err, rpctypes.Error(rpctypes.ErrGRPCNotSupportedForLearner))
}

// Reconsider implements pool.User.
func (u *use) Reconsider(action detector.Action) {
	if u.leaveAt != detector.Keep && action >= u.leaveAt {
		u.cancel(errMemberDown)
	}
}

// Pinger implements pool.User.
func (u *use) Pinger() pool.Pinger {
	return func(ctx context.Context, server *pool.Server, q detector.Question) (detector.Fault, string) {
		var s *pb.StatusResponse
		conn, err := u.cluster.Conn(server.Target().HostPort)
		if err == nil && q == detector.Redial {
			s, err = conn.Redial(ctx, detector.Stalled/2)
		} else if err == nil {
			s, err = conn.Status(ctx)
		}
		switch {
		case err != nil:
			return faultOf(err, false), err.Error()
		case etcdmember.Unfit(s) != "":
			return detector.Unready, etcdmember.Unfit(s)
		}
		return detector.None, ""
	}
}

func faultOf(err error, unconnected bool) detector.Fault {
	if errors.Is(err, etcdmember.ErrOtherCluster) {
		return detector.Untrusted
	}
	return trust.Fault(err, unconnected)
}
