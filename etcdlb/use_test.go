package etcdlb

import (
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func TestWhichErrorsProveThatAWriteWasNotApplied(t *testing.T) {
	for _, test := range []struct {
		err                 error
		unseen, memberFault bool
	}{
		{nil, false, false},
		{rpctypes.ErrGRPCKeyNotFound, false, false},
		{rpctypes.ErrGRPCUnhealthy, false, false},
		{rpctypes.ErrGRPCNoLeader, true, true},
		{rpctypes.ErrGRPCNotSupportedForLearner, true, true},
		{status.Error(codes.Unknown, "raft proposal dropped"), true, true},
		{status.Error(codes.Unknown, "raft: stopped"), false, true},
		{rpctypes.ErrGRPCTimeout, false, true},
		{rpctypes.ErrGRPCStopped, false, true},
	} {
		if unseen, fault := refusedUnseen(test.err), (&use{ctx: t.Context()}).finish(test.err); unseen != test.unseen || fault != test.memberFault {
			t.Errorf("%v: unseen %t, the member's fault %t", test.err, unseen, fault)
		}
	}
}
