package controlplane

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	"github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc"
)

// fullStatus answers with every field set, whatever it is asked.
type fullStatus struct {
	apilbv1grpc.UnimplementedStatusServiceServer
}

func (fullStatus) GetStatus(context.Context, *apilbv1.GetStatusRequest) (*apilbv1.GetStatusResponse, error) {
	resp := &apilbv1.GetStatusResponse{}
	fillFields(resp.ProtoReflect())
	resp.Restricted = false
	return resp, nil
}

func fillFields(m protoreflect.Message) {
	for i := range m.Descriptor().Fields().Len() {
		field := m.Descriptor().Fields().Get(i)
		value, scalar := map[protoreflect.Kind]any{
			protoreflect.StringKind: "text", protoreflect.BoolKind: true, protoreflect.EnumKind: protoreflect.EnumNumber(1), protoreflect.DoubleKind: 1.0,
			protoreflect.Int32Kind: int32(1), protoreflect.Int64Kind: int64(1), protoreflect.Uint32Kind: uint32(1), protoreflect.Uint64Kind: uint64(1),
		}[field.Kind()]
		switch {
		case scalar && field.IsList():
			m.Mutable(field).List().Append(protoreflect.ValueOf(value))
		case scalar:
			m.Set(field, protoreflect.ValueOf(value))
		case field.IsList():
			fillFields(m.Mutable(field).List().AppendMutable().Message())
		default:
			fillFields(m.Mutable(field).Message())
		}
	}
}

// A new field fails this test until it is either shown to every caller or withheld here.
func TestWhatEachCallerSees(t *testing.T) {
	whole, _ := fullStatus{}.GetStatus(t.Context(), nil)
	want := proto.CloneOf(whole)
	want.Restricted, want.Clients, want.History, want.Warnings = true, nil, nil, nil
	want.PolicyError = "the policy ConfigMap cannot be read, or is not valid; see xds-server's log"
	for _, s := range slices.Concat(want.GetServers(), want.GetLostServers(), want.GetEtcdMembers()) {
		s.DrainOwner, s.DrainReason = "", ""
	}
	reviews, refusal := 0, errors.New("ask for the role")
	service := Restrict(fullStatus{}, func(context.Context) error {
		reviews++
		return refusal
	})

	if got, err := service.GetStatus(t.Context(), &apilbv1.GetStatusRequest{}); err != nil || !proto.Equal(got, want) || reviews != 0 {
		t.Errorf("asking for the servers alone gave %v, %v after %d reviews, want %v", got, err, reviews, want)
	}
	want.Warnings = []string{"the clients are not listed: ask for the role"}
	if got, err := service.GetStatus(t.Context(), &apilbv1.GetStatusRequest{MaxClients: 1}); err != nil || !proto.Equal(got, want) {
		t.Errorf("asking for clients gave %v, %v, want %v", got, err, want)
	}
	if _, err := service.GetStatus(t.Context(), &apilbv1.GetStatusRequest{MaxChanges: 1}); status.Code(err) != codes.PermissionDenied || !strings.Contains(err.Error(), "ask for the role") {
		t.Errorf("asking for changes gave %v", err)
	}
	refusal = nil
	if got, err := service.GetStatus(t.Context(), &apilbv1.GetStatusRequest{MaxClients: 1, MaxChanges: 1}); err != nil || !proto.Equal(got, whole) {
		t.Errorf("a caller with the right got %v, %v", got, err)
	}
}
