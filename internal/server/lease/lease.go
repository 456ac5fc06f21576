// Package lease lets servers announce themselves with coordination Leases.
package lease

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/server/discovery"
)

// Role says what a Lease announces.
type Role string

// The roles.
const (
	APIServer Role = "kube-apiserver"
	Replica   Role = "xds-server"
)

const (
	roleLabel        = kube.Prefix + "role"
	memberAnnotation = kube.Prefix + "member"
	formatVersion    = 1

	// Duration is how long a Lease lasts, and renewEvery how often it is renewed.
	Duration   = 10 * time.Second
	renewEvery = 2 * time.Second
)

// record is the format of memberAnnotation, on a Lease whose roleLabel is a Role. For example:
//
//	{"version":1,"address":"10.0.0.1:6443","node":"cp-1","zone":"eu-1a","weight":100}
type record struct {
	Version int    `json:"version"`
	Address string `json:"address"`
	Node    string `json:"node,omitempty"`
	Zone    string `json:"zone,omitempty"`
	Weight  uint32 `json:"weight,omitempty"`
}

// Name returns the name of the Lease for an address, which is the same after a restart.
func Name(role Role, hostPort string) string {
	sum := sha256.Sum256([]byte(hostPort))
	return fmt.Sprintf("%s-%x", role, sum[:6])
}

// Annotation returns the text that describes a member.
func Annotation(m discovery.Member) string {
	text, _ := json.Marshal(record{formatVersion, m.Address, m.Node, m.Zone, m.Weight}) // Plain fields cannot fail.
	return string(text)
}

// Parse returns the member that a Lease announces.
func Parse(l *coordinationv1.Lease) (discovery.Member, error) {
	var r record
	err := json.Unmarshal([]byte(l.Annotations[memberAnnotation]), &r)
	if err == nil && r.Version != formatVersion {
		err = fmt.Errorf("version %d is not known to this release, which reads version %d", r.Version, formatVersion)
	}
	if err == nil {
		r.Address, err = address.HostPort(r.Address)
	}
	if err == nil && r.Weight != 0 {
		err = policy.CheckWeight(int(r.Weight))
	}
	if err != nil {
		return discovery.Member{}, fmt.Errorf("annotation %s of Lease %s/%s: %w", memberAnnotation, l.Namespace, l.Name, err)
	}
	return discovery.Member{Address: r.Address, Node: r.Node, Zone: r.Zone, Weight: r.Weight}, nil
}
