package xdsserver

import (
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/mem"
)

// Limits on one client, each far above real use.
const (
	// maxMessage leaves room for Envoy's first request, which lists its extensions in about 60 KiB.
	maxMessage = 512 << 10
	// MaxStreamsPerConn covers ADS, LRS, health checks and status calls. The caller must refuse the rest.
	MaxStreamsPerConn = 32
	maxHeaderBytes    = 32 << 10
	maxResourceNames  = 100
	// A stream may send requestBurst requests at once, and requestRate a second after.
	requestRate  = 20
	requestBurst = 100
	// maxReportEntries bounds the localities and endpoints in one load report.
	maxReportEntries = 1024
)

// ServerOptions returns the gRPC options that Server needs.
func ServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ForceServerCodecV2(codec{encoding.GetCodecV2(proto.Name)}),
		grpc.MaxRecvMsgSize(maxMessage),
		// At this limit a client waits in silence, so it must not be the first that one meets.
		grpc.MaxConcurrentStreams(2 * MaxStreamsPerConn),
		grpc.MaxHeaderListSize(maxHeaderBytes),
		// Each connection owns a read buffer, and nearly all requests are tiny.
		grpc.ReadBufferSize(512),
		// Write buffers are pooled, but in a broadcast every connection holds one at once.
		grpc.WriteBufferSize(4 << 10),
		// Fixed windows spare each connection the pings that estimate its bandwidth.
		grpc.StaticStreamWindowSize(64 << 10),
		grpc.StaticConnWindowSize(64 << 10),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 30 * time.Second, Timeout: 15 * time.Second, MaxConnectionIdle: 5 * time.Minute}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 4 * time.Second, PermitWithoutStream: true}),
	}
}

// codec passes on responses that are already encoded.
type codec struct{ encoding.CodecV2 }

func (c codec) Marshal(message any) (mem.BufferSlice, error) {
	if r, is := message.(*response); is {
		return r.encoded, nil
	}
	return c.CodecV2.Marshal(message)
}
