package wire

import (
	"errors"

	"google.golang.org/protobuf/encoding/protowire"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Lease is coordination.k8s.io/v1's. It is repeated here so that the node proxy links no typed API.
type Lease struct {
	Metadata metav1.ObjectMeta `json:"metadata"`
	Spec     LeaseSpec         `json:"spec"`
}

// LeaseSpec has the zero value for a field that is absent.
type LeaseSpec struct {
	HolderIdentity       string           `json:"holderIdentity"`
	LeaseDurationSeconds int64            `json:"leaseDurationSeconds"`
	AcquireTime          metav1.MicroTime `json:"acquireTime"`
	RenewTime            metav1.MicroTime `json:"renewTime"`
	LeaseTransitions     int64            `json:"leaseTransitions"`
	Strategy             string           `json:"strategy"`
	PreferredHolder      string           `json:"preferredHolder"`
}

// Unmarshal implements Object.
func (l *Lease) Unmarshal(protobuf []byte) error {
	spec := field(protobuf, 2)
	integer := func(number protowire.Number) int64 {
		n, _ := protowire.ConsumeVarint(field(spec, number))
		return int64(n) //nolint:gosec // That is how protobuf encodes an int32.
	}
	l.Spec = LeaseSpec{
		HolderIdentity: string(field(spec, 1)), LeaseDurationSeconds: integer(2), LeaseTransitions: integer(5),
		Strategy: string(field(spec, 6)), PreferredHolder: string(field(spec, 7)),
	}
	return errors.Join(l.Metadata.Unmarshal(field(protobuf, 1)), l.Spec.AcquireTime.Unmarshal(field(spec, 3)), l.Spec.RenewTime.Unmarshal(field(spec, 4)))
}
