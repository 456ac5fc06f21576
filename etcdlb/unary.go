package etcdlb

import (
	"context"
	"errors"
	"fmt"
	"path"
	"reflect"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

// overdue is when an unanswered call has its member pinged, and a read of one key is hedged.
const overdue = 200 * time.Millisecond

// call is one unary call. Its messages are untyped because gRPC's interceptors are.
type call struct {
	memberIterator
	method     string
	req, reply any
	options    []grpc.CallOption
}

func (r *router) unary(ctx context.Context, method string, req, reply any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, options ...grpc.CallOption) error {
	c := &call{memberIterator: memberIterator{router: r, target: targetOf(ctx)}, method: method, req: req, reply: reply}
	// A hedge that lost may end after the call, so it must not write to the caller's memory.
	c.options = append(slices.DeleteFunc(slices.Clone(options), func(option grpc.CallOption) bool {
		switch option.(type) {
		case grpc.PeerCallOption, grpc.HeaderCallOption, grpc.TrailerCallOption:
			return true
		}
		return false
	}), grpc.WaitForReady(false))
	if _, is := req.(*pb.MoveLeaderRequest); is && c.target.member == "" {
		c.target.leader = true
	}
	if isRead(method, req) {
		return c.read(ctx)
	}
	err := c.write(ctx)
	if strings.HasPrefix(method, "/etcdserverpb.Cluster/") && err == nil {
		// The member that was just removed must not get the next call.
		_ = r.refresh(ctx)
	}
	return err
}

func isRead(method string, req any) bool {
	switch req := req.(type) {
	case *pb.TxnRequest:
		return !slices.ContainsFunc(slices.Concat(req.Success, req.Failure), func(op *pb.RequestOp) bool { return op.GetRequestRange() == nil })
	case *pb.AlarmRequest:
		return req.Action == pb.AlarmRequest_GET
	}
	return slices.Contains([]string{
		"Range", "MemberList", "Status", "Hash", "HashKV", "LeaseTimeToLive", "LeaseLeases",
		"AuthStatus", "UserGet", "UserList", "RoleGet", "RoleList",
	}, path.Base(method))
}

// isRepeatable reports the writes that clientv3 repeats, in its retry.go. The worst that comes of it is a spare lease, which expires.
func isRepeatable(method string) bool {
	return slices.Contains([]string{"LeaseGrant", "LeaseRevoke", "Alarm", "MoveLeader"}, path.Base(method))
}

// result is the end of one try.
type result struct {
	address string
	reply   any
	err     error
	// memberFault means that another member might do better, and sent that this one may have acted.
	memberFault, sent bool
}

func (c *call) try(ctx context.Context, address string, reply any, leaveAt detector.Action) result {
	if c.target.member != "" {
		leaveAt = detector.Keep
	}
	u, err := c.router.begin(ctx, address, overdue, leaveAt)
	if err != nil {
		return result{err: err}
	}
	defer u.end()
	if err := u.connect(); err != nil {
		return result{err: err, memberFault: true}
	}
	// gRPC names the peer only once it has a stream for the call.
	var reached peer.Peer
	err = u.conn.Invoke(u.ctx, c.method, c.req, reply, append(slices.Clip(c.options), grpc.Peer(&reached))...)
	r := result{reply: reply, err: err, memberFault: u.finish(err), sent: reached.Addr != nil && !refusedUnseen(err)}
	if r.memberFault && u.ctx.Err() != nil {
		r.err = errMemberDown
	}
	return r
}

// write sends a call to a second member only if the first provably did not act on it, or if it is repeatable.
func (c *call) write(ctx context.Context) error {
	repeat := isRepeatable(c.method) && c.target.member == ""
	if c.target.member == "" {
		// A member without a leader then refuses at once, instead of holding the write.
		ctx = clientv3.WithRequireLeader(ctx)
	}
	for {
		address, err := c.next(ctx)
		if err != nil {
			return err
		}
		switch r := c.try(ctx, address, c.reply, detector.FailWrites); {
		case r.memberFault && r.sent && !repeat:
			return fmt.Errorf("etcdlb: %w: member %s failed during %s, which may or may not have been applied: %s",
				errOutcomeUnknown, address, c.method, r.err.Error())
		case r.memberFault, c.target.leader && errors.Is(rpctypes.Error(r.err), rpctypes.ErrNotLeader):
			c.problem = r.err
		default:
			return r.err
		}
	}
}

// read tries members until one answers. A member that fails a ping is left. A
// read of one key is also hedged when it is overdue, which a range, being
// possibly huge, is not.
func (c *call) read(ctx context.Context) error {
	tries, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make(chan result)
	running := 0
	start := func(address string) {
		running++
		go func() {
			r := c.try(tries, address, reflect.New(reflect.TypeOf(c.reply).Elem()).Interface(), detector.MoveReads)
			r.address = address
			select {
			case results <- r:
			case <-tries.Done():
			}
		}()
	}
	var hedge <-chan time.Time
	var hedgedTo string
	var paid, helped bool
	defer func() { c.router.budget.endRead(paid, helped || hedgedTo == "") }()
	if req, is := c.req.(*pb.RangeRequest); is && len(req.RangeEnd) == 0 && c.target == (target{}) {
		hedge = time.After(overdue)
	}
	for {
		if running == 0 {
			address, err := c.next(ctx)
			if err != nil {
				return err
			}
			start(address)
		}
		select {
		case <-ctx.Done():
			return c.expired(ctx)
		case <-hedge:
			paid = c.router.budget.spend()
			if paid {
				hedgedTo = c.untried(balancer.Degraded)
			}
			if hedgedTo != "" {
				start(hedgedTo)
			}
		case r := <-results:
			running--
			if r.memberFault {
				c.problem = r.err
				continue
			}
			helped = r.address == hedgedTo
			if r.err == nil {
				reflect.ValueOf(c.reply).Elem().Set(reflect.ValueOf(r.reply).Elem())
			}
			return r.err
		}
	}
}
