package etcdlb

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
)

type targetKey struct{}

// target is where the caller wants a call to go. The zero value is anywhere.
type target struct {
	leader bool
	member string
}

func targetOf(ctx context.Context) target {
	t, _ := ctx.Value(targetKey{}).(target)
	return t
}

// WithLeader sends calls made with the context to the leader, and waits out an
// election. MoveLeader needs no such context.
func WithLeader(ctx context.Context) context.Context {
	return context.WithValue(ctx, targetKey{}, target{leader: true})
}

// WithMember sends calls made with the context to one member, healthy or not,
// given by its name or an endpoint. They fail if that member does.
//
// A client shares one stream among its watches and one among its keep-alives,
// so neither this nor WithLeader applies to those.
func WithMember(ctx context.Context, member string) context.Context {
	return context.WithValue(ctx, targetKey{}, target{member: member})
}

// maintenance sends the calls that name an endpoint to that member.
type maintenance struct{ clientv3.Maintenance }

func (m maintenance) Status(ctx context.Context, endpoint string) (*clientv3.StatusResponse, error) {
	return m.Maintenance.Status(withEndpoint(ctx, endpoint), endpoint)
}

func (m maintenance) Defragment(ctx context.Context, endpoint string) (*clientv3.DefragmentResponse, error) {
	return m.Maintenance.Defragment(withEndpoint(ctx, endpoint), endpoint)
}

func (m maintenance) HashKV(ctx context.Context, endpoint string, revision int64) (*clientv3.HashKVResponse, error) {
	return m.Maintenance.HashKV(withEndpoint(ctx, endpoint), endpoint, revision)
}

// withEndpoint leaves the choice to the context if the endpoint is empty.
func withEndpoint(ctx context.Context, endpoint string) context.Context {
	if endpoint == "" {
		return ctx
	}
	return WithMember(ctx, endpoint)
}
