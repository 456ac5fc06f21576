package xdsnode

import (
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	// newsKey is in the metadata of a load report's node.
	newsKey = "apilb.news"
	maxNews = 16 << 10

	// MaxFailovers is the most that one report tells of.
	MaxFailovers = 16
	// MaxFailoverAge is how old they may be.
	MaxFailoverAge = 24 * time.Hour
)

// WithNews returns a copy of a node, for one load report.
func WithNews(node *corev3.Node, news *apilbv1.ClientNews) *corev3.Node {
	text, _ := protojson.Marshal(news) // Addresses and fixed words cannot fail.
	with := &corev3.Node{Metadata: &structpb.Struct{Fields: map[string]*structpb.Value{newsKey: structpb.NewStringValue(string(text))}}}
	proto.Merge(with, node)
	return with
}

// ParseNews returns nil if there is none that can be read.
func ParseNews(node *corev3.Node) *apilbv1.ClientNews {
	text := node.GetMetadata().GetFields()[newsKey].GetStringValue()
	if text == "" || len(text) > maxNews {
		return nil
	}
	news := &apilbv1.ClientNews{}
	if (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal([]byte(text), news) != nil {
		return nil
	}
	return news
}
