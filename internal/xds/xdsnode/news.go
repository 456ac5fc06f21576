package xdsnode

import (
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	xdsv1 "github.com/apilb/apilb/proto/apilb/xds/v1"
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
func WithNews(node *xdsv1.Node, news *apilbv1.ClientNews) *xdsv1.Node {
	text, _ := protojson.Marshal(news) // Addresses and fixed words cannot fail.
	with := &xdsv1.Node{Metadata: &structpb.Struct{Fields: map[string]*structpb.Value{newsKey: structpb.NewStringValue(string(text))}}}
	proto.Merge(with, node)
	return with
}

// ParseNews takes a node's metadata, and returns nil if there is none that can be read.
func ParseNews(metadata *structpb.Struct) *apilbv1.ClientNews {
	text := metadata.GetFields()[newsKey].GetStringValue()
	if text == "" || len(text) > maxNews {
		return nil
	}
	news := &apilbv1.ClientNews{}
	if (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal([]byte(text), news) != nil {
		return nil
	}
	return news
}
