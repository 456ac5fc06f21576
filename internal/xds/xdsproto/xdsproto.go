// Package xdsproto puts plain values in xDS's wire forms, and takes them out.
package xdsproto

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/pkg/balancer"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// The type URLs of the resources.
const (
	ListenerType = "type.googleapis.com/envoy.config.listener.v3.Listener"
	ClusterType  = "type.googleapis.com/envoy.config.cluster.v3.Cluster"
	EndpointType = "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment"
)

// MetadataKey is where apilb.v1 messages sit in typed_filter_metadata.
const MetadataKey = "apilb"

// Resource is an encoded xDS resource.
type Resource struct {
	// Version is a hash of the body, so replicas that agree give the same one.
	Version string
	// Body must not be changed.
	Body *anypb.Any
}

// Encode encodes a resource deterministically and derives its version.
func Encode(m proto.Message) (Resource, error) {
	body := &anypb.Any{}
	if err := anypb.MarshalFrom(body, m, proto.MarshalOptions{Deterministic: true}); err != nil {
		return Resource{}, fmt.Errorf("encoding %s: %w", proto.MessageName(m), err)
	}
	sum := sha256.Sum256(body.GetValue())
	return Resource{Version: hex.EncodeToString(sum[:8]), Body: body}, nil
}

// Text replaces invalid UTF-8, which protobuf refuses to encode.
func Text(text string) string { return strings.ToValidUTF8(text, "?") }

// AffinityToProto returns the mode's wire form.
func AffinityToProto(a balancer.Affinity) apilbv1.Affinity {
	return apilbv1.Affinity(apilbv1.Affinity_value["AFFINITY_"+strings.ToUpper(string(a))])
}

// AffinityFromProto returns the zero value for a mode that this release does not know.
func AffinityFromProto(a apilbv1.Affinity) balancer.Affinity {
	affinity, _ := balancer.ParseAffinity(strings.TrimPrefix(a.String(), "AFFINITY_"))
	return affinity
}

// Socket is a SocketAddress, of Envoy's package or of ours.
type Socket interface {
	GetAddress() string
	GetPortValue() uint32
}

// ParseAddress returns the canonical "host:port" of an address from a peer.
func ParseAddress(socket Socket) (string, error) {
	return address.HostPort(net.JoinHostPort(socket.GetAddress(), strconv.FormatUint(uint64(socket.GetPortValue()), 10)))
}
