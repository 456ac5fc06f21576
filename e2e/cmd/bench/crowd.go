package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	adsv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/protobuf/proto"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/snapshot"
)

// crowd is many ADS clients, each on its own connection. They share the
// machine with the server that is being measured, so they speak HTTP/2 frames
// themselves: gRPC's client would cost more than the server does.
type crowd struct {
	size    int
	updates atomic.Int64
	// last is when the latest update arrived, in Unix nanoseconds.
	last atomic.Int64
}

func startCrowd(t cluster.T, address string, size int) *crowd {
	c := &crowd{size: size}
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	var running sync.WaitGroup
	t.Cleanup(func() { cancel(); running.Wait() })
	for n := range size {
		running.Go(func() {
			for ctx.Err() == nil {
				time.Sleep(rand.N(time.Second))
				if conn, err := (&net.Dialer{}).DialContext(ctx, "tcp", address); err == nil {
					stop := context.AfterFunc(ctx, func() { conn.Close() })
					_ = c.follow(conn, fmt.Sprint("node-", n)) // It dials again.
					stop()
					conn.Close()
				}
			}
		})
	}
	return c
}

func (c *crowd) follow(conn net.Conn, id string) error {
	out := bufio.NewWriterSize(conn, 512)
	framer, names := http2.NewFramer(out, bufio.NewReaderSize(conn, 2048)), []string{snapshot.APIServers}
	send := func(req *adsv3.DiscoveryRequest) error {
		body, _ := proto.Marshal(req)
		return framer.WriteData(1, false, append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(body))), body...))
	}
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	_, err := io.WriteString(out, http2.ClientPreface)
	for _, field := range [][2]string{
		{":method", "POST"},
		{":scheme", "http"},
		{":authority", "xds"},
		{":path", adsv3.AggregatedDiscoveryService_StreamAggregatedResources_FullMethodName},
		{"content-type", "application/grpc"},
	} {
		err = errors.Join(err, encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]}))
	}
	// A run sends and receives too little to need any flow control.
	err = errors.Join(err, framer.WriteSettings(), framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: block.Bytes(), EndHeaders: true}),
		send(&adsv3.DiscoveryRequest{Node: &corev3.Node{Id: id}, TypeUrl: xdsproto.ClusterType, ResourceNames: names}),
		send(&adsv3.DiscoveryRequest{TypeUrl: xdsproto.EndpointType, ResourceNames: names}))

	var received []byte
	for err == nil {
		var frame http2.Frame
		if err = out.Flush(); err == nil {
			frame, err = framer.ReadFrame()
		}
		switch frame := frame.(type) {
		case *http2.SettingsFrame:
			if !frame.IsAck() {
				err = framer.WriteSettingsAck()
			}
		case *http2.PingFrame:
			err = framer.WritePing(true, frame.Data)
		case *http2.DataFrame:
			received = append(received, frame.Data()...)
		}
		// A gRPC message follows a flag and its length.
		for err == nil && len(received) >= 5 && len(received) >= 5+int(binary.BigEndian.Uint32(received[1:])) {
			end, resp := 5+binary.BigEndian.Uint32(received[1:]), &adsv3.DiscoveryResponse{}
			err = proto.Unmarshal(received[5:end], resp)
			if resp.GetTypeUrl() == xdsproto.EndpointType && len(resp.GetResources()) == 1 {
				c.last.Store(time.Now().UnixNano())
				c.updates.Add(1)
			}
			received = append(received[:0], received[end:]...)
			err = errors.Join(err, send(&adsv3.DiscoveryRequest{
				TypeUrl: resp.GetTypeUrl(), ResourceNames: names, VersionInfo: resp.GetVersionInfo(), ResponseNonce: resp.GetNonce(),
			}))
		}
	}
	return err
}

func (c *crowd) await(t cluster.T) {
	cluster.Eventually(t, "all have the update", func() error {
		return cluster.Expect(c.updates.Load() >= int64(c.size), "%d have", c.updates.Load())
	})
}

// after returns the time from a change until the last client has endpoints.
func (c *crowd) after(t cluster.T, change func()) time.Duration {
	c.updates.Store(0)
	start := time.Now()
	change()
	c.await(t)
	return time.Unix(0, c.last.Load()).Sub(start)
}
