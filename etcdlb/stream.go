package etcdlb

import (
	"context"
	"errors"
	"io"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
)

// stream opens a stream on a member. When the member goes bad the stream ends
// with Unavailable, upon which clientv3 opens another: it resumes each watch
// from its next revision, and carries on with keep-alives.
func (r *router) stream(ctx context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, method string, _ grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	o := &memberIterator{router: r, target: targetOf(ctx)}
	s := &memberStream{router: r}
	// A snapshot cannot be resumed, so it stays until its member is confirmed gone.
	leaveAt := detector.CloseConns
	if desc.ClientStreams {
		o.target, leaveAt = target{}, detector.Leave
		md, _ := metadata.FromOutgoingContext(ctx)
		s.callerRequiresLeader = slices.Contains(md.Get(rpctypes.MetadataRequireLeaderKey), rpctypes.MetadataHasLeader)
		// A member that is cut off then ends the stream, instead of letting it go stale.
		ctx = clientv3.WithRequireLeader(ctx)
	}
	for {
		address, err := o.next(ctx)
		if err != nil {
			return nil, err
		}
		if s.use, err = r.begin(ctx, address, pool.Stream, leaveAt); err != nil {
			return nil, err
		}
		o.problem = s.use.connect()
		if o.problem == nil {
			s.ClientStream, o.problem = s.use.conn.NewStream(s.use.ctx, desc, method, append(slices.Clip(options), grpc.WaitForReady(false))...)
		}
		if o.problem == nil {
			context.AfterFunc(s.use.ctx, s.use.end)
			return s, nil
		}
		s.use.end()
	}
}

type memberStream struct {
	grpc.ClientStream
	router               *router
	use                  *use
	callerRequiresLeader bool
}

func (s *memberStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	if err == nil {
		s.use.finish(nil)
		return nil
	}
	defer s.use.end()
	if errors.Is(err, io.EOF) || !s.use.finish(err) {
		return err
	}
	if s.callerRequiresLeader && refusedUnseen(err) {
		if _, none := s.router.leader(s.router.ctx); none != nil {
			// No member has a leader, and the caller asked to be told.
			return err
		}
	}
	return status.Errorf(codes.Unavailable, "etcdlb: leaving member %s: %s", s.use.address, status.Convert(err).Message())
}
