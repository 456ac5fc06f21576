package etcdlb

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/etcd/etcdmember"
	"github.com/apilb/apilb/pkg/balancer"
)

const (
	// roundPause is the wait before all the members are tried again.
	roundPause = 100 * time.Millisecond
	// connectPatience is how long a call waits for one member's connection.
	connectPatience = 2 * time.Second
)

var errMemberDown = errors.New("the member is down or cut off from the quorum")

// use is one call on one member. It is the member's user in the pool until end.
type use struct {
	cluster *etcdmember.Cluster
	address string
	// server is nil for a member that the pool does not know, such as a learner.
	server *pool.Server
	conn   *etcdmember.Conn
	stream bool
	// leaveAt is the standing at which the use gives up, or Keep for never.
	leaveAt pool.Standing
	ctx     context.Context
	cancel  context.CancelCauseFunc
	release func()
}

func (r *router) begin(ctx context.Context, address string, stream bool, leaveAt pool.Standing) (*use, error) {
	conn, err := r.cluster.Conn(address)
	if err != nil {
		return nil, err
	}
	u := &use{cluster: r.cluster, address: address, conn: conn, stream: stream, leaveAt: leaveAt, release: conn.Hold(leaveAt == pool.Keep)}
	u.ctx, u.cancel = context.WithCancelCause(ctx)
	u.server = r.pool.Pick(pool.Choice{Skip: func(s *pool.Server) bool { return s.Target().HostPort != address }})
	if u.server != nil {
		u.server.Begin(u, stream)
	}
	return u, nil
}

func (u *use) end() {
	u.release()
	if u.cancel(nil); u.server != nil {
		u.server.End(u, u.stream)
	}
}

// connect returns nil once the member can be called. After an error, nothing has been sent.
func (u *use) connect() error {
	ctx, cancel := context.WithTimeout(u.ctx, connectPatience)
	defer cancel()
	err := u.conn.Connect(ctx)
	if err != nil {
		u.blame(faultOf(err), err)
	}
	return err
}

func (u *use) blame(fault pool.Fault, err error) {
	if u.server != nil && u.ctx.Err() == nil {
		u.server.Fail(fault, err.Error(), u.Pinger())
	}
}

// finish tells the pool how a call ended, and reports whether the member, and
// not the request, was at fault.
func (u *use) finish(err error) (memberFault bool) {
	switch {
	case err != nil && errors.Is(context.Cause(u.ctx), errMemberDown):
		return true
	case refusedUnseen(err) || brokeOff(err):
		u.blame(pool.Suspect, err)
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
func (u *use) Reconsider(standing pool.Standing) {
	if u.leaveAt != pool.Keep && standing >= u.leaveAt {
		u.cancel(errMemberDown)
	}
}

// Pinger implements pool.User.
func (u *use) Pinger() pool.Pinger {
	cluster, own := u.cluster, u.server
	return func(ctx context.Context, server *pool.Server) (pool.Fault, string) {
		conn, err := cluster.Conn(server.Target().HostPort)
		if err != nil {
			return faultOf(err), err.Error()
		}
		s, err := conn.Status(ctx)
		switch {
		case err != nil && ctx.Err() != nil:
			if server == own || errors.Is(context.Cause(ctx), pool.ErrHangUp) {
				// It may be the tunnel that is dead, and a new one may take another apiserver.
				conn.Drop()
			}
			return pool.Silent, ""
		case err != nil:
			return faultOf(err), err.Error()
		case etcdmember.Unfit(s) != "":
			return pool.Unready, etcdmember.Unfit(s)
		}
		return pool.None, ""
	}
}

func faultOf(err error) pool.Fault {
	if trust.Refused(err) || errors.Is(err, etcdmember.ErrOtherCluster) {
		return pool.Untrusted
	}
	return pool.Unreachable
}

// rota hands out the members that one call should try.
type rota struct {
	router *router
	target target
	tried  []string
	// problem is why the last try failed.
	problem error
}

// untried returns the best member no worse than limit that this round has not had, or "".
func (o *rota) untried(limit balancer.Health) string {
	s := o.router.pool.Pick(pool.Choice{Skip: func(s *pool.Server) bool {
		return s.Health() > limit || slices.Contains(o.tried, s.Target().HostPort)
	}})
	if s == nil {
		return ""
	}
	o.tried = append(o.tried, s.Target().HostPort)
	return s.Target().HostPort
}

// limit keeps a call off members that are known to be bad while any is not:
// during an election it is better to ask the good ones again.
func (o *rota) limit() balancer.Health {
	if home := o.router.pool.Home(); home != nil && home.Health() < balancer.Unhealthy {
		return balancer.Standby
	}
	return balancer.Dead
}

// next returns the next member to try. As with any etcd client, a call waits
// until ctx ends for a member that can serve it.
func (o *rota) next(ctx context.Context) (string, error) {
	if o.target.member != "" {
		if o.problem != nil {
			return "", fmt.Errorf("etcdlb: member %s: %s", o.target.member, o.problem.Error())
		}
		return o.router.named(ctx, o.target.member)
	}
	for first := o.problem == nil; ctx.Err() == nil; first = false {
		if !o.target.leader {
			if address := o.untried(o.limit()); address != "" {
				return address, nil
			}
		}
		if o.tried = nil; !first {
			select {
			case <-time.After(roundPause):
			case <-ctx.Done():
			case <-o.router.ctx.Done():
				return "", fmt.Errorf("etcdlb: the client is closed: %w", context.Canceled)
			}
		}
		if o.target.leader {
			address, err := o.router.leader(ctx)
			if err == nil {
				return address, nil
			}
			o.problem = err
		}
	}
	return "", o.expired(ctx)
}

// expired says why a call ran out of time, where plain clientv3 would say only that it did.
func (o *rota) expired(ctx context.Context) error {
	if o.problem == nil || errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	// The cause is text only: clientv3 would retry if it found a gRPC status in the chain.
	return fmt.Errorf("etcdlb: no member served the call (last: %s): %w", o.problem.Error(), ctx.Err())
}
