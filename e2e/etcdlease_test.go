package e2e

import (
	"slices"
	"sync"
	"testing"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/etcdlb"
)

func TestEtcdLeasesAreGrantedAndRevokedThoughTheMemberHangs(t *testing.T) {
	e, ctx := cluster.StartEtcd(t, 3, nil), t.Context()
	client := must(etcdlb.New(ctx, etcdlb.Options{Endpoints: e.URLs()}))(t)
	defer client.Close()
	old := must(client.Grant(ctx, 600))(t)
	inUse := slices.IndexFunc(e.Members, func(m *cluster.EtcdMember) bool {
		return must(m.Client.Status(ctx, m.URL))(t).Header.GetMemberId() == old.GetMemberId()
	})
	e.Members[inUse].Hang()

	var calls sync.WaitGroup
	calls.Go(func() {
		if _, err := client.Grant(ctx, 600); err != nil {
			t.Errorf("Grant: %v", err)
		}
	})
	calls.Go(func() {
		if _, err := client.Revoke(ctx, old.ID); err != nil {
			t.Errorf("Revoke: %v", err)
		}
	})
	calls.Wait()
	if left := must(client.Leases(ctx))(t).Leases; len(left) != 1 || left[0].ID == old.ID {
		t.Errorf("the leases are %v, and the revoked one was %v", left, old.ID)
	}
}
