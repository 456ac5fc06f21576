package xdsclient

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	xdsv1 "github.com/apilb/apilb/proto/apilb/xds/v1"
)

// Load is the client's use of one endpoint.
type Load struct {
	// Address is the endpoint's, as the control plane gave it.
	Address string
	// Issued counts all requests so far.
	Issued uint64
	// InFlight counts open requests, and Streams open long-lived ones.
	InFlight, Streams uint64
}

// report sends load until ctx ends, or the server turns out to have no LRS.
func (c *Client) report(ctx context.Context, conn *grpc.ClientConn, node *xdsv1.Node) {
	for backoff := newBackoff(); ctx.Err() == nil; {
		start := time.Now()
		if status.Code(c.streamLoad(ctx, conn, node)) == codes.Unimplemented {
			return
		}
		if time.Since(start) > stable {
			backoff = newBackoff()
		}
		select {
		case <-time.After(backoff.Step()):
		case <-ctx.Done():
		}
	}
}

// streamLoad runs one stream to its end, and returns why it ended.
func (c *Client) streamLoad(ctx context.Context, conn *grpc.ClientConn, node *xdsv1.Node) error {
	stream, err := open[xdsv1.LoadStatsRequest, xdsv1.LoadStatsResponse](ctx, conn, lrsMethod)
	if err != nil {
		return err
	}
	// A failed Send says only EOF. Recv has the reason.
	_ = stream.Send(&xdsv1.LoadStatsRequest{Node: node})
	resp, err := stream.Recv()
	if err != nil {
		return err
	}
	defer c.outbox.settle(false)
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() { c.sendLoad(stream, node, resp.GetLoadReportingInterval().AsDuration()) })
	// Send would notice the end only at the next report.
	for err == nil {
		if _, err = stream.Recv(); err == nil {
			c.outbox.settle(true)
		}
	}
	return err
}

func (c *Client) sendLoad(stream grpc.BidiStreamingClient[xdsv1.LoadStatsRequest, xdsv1.LoadStatsResponse], node *xdsv1.Node, interval time.Duration) {
	ctx, ticker := stream.Context(), time.NewTicker(max(interval, time.Second))
	defer ticker.Stop()
	issued, told := map[string]uint64{}, ""
	for _, load := range c.config.Load() {
		issued[load.Address] = load.Issued
	}
	// The first report goes at once, so that open streams are never missing from a drain's count.
	for last := time.Now(); ctx.Err() == nil; {
		group := &xdsv1.UpstreamLocalityStats{}
		next := map[string]uint64{}
		for _, load := range c.config.Load() {
			next[load.Address] = load.Issued
			load.Issued -= min(issued[load.Address], load.Issued)
			if load.Issued+load.InFlight+load.Streams > 0 {
				group.UpstreamEndpointStats = append(group.UpstreamEndpointStats, endpointStats(load))
				group.TotalIssuedRequests += load.Issued
				group.TotalRequestsInProgress += load.InFlight + load.Streams
			}
		}
		stats := &xdsv1.ClusterStats{
			ClusterName:           c.config.Cluster,
			UpstreamLocalityStats: []*xdsv1.UpstreamLocalityStats{group},
			LoadReportInterval:    durationpb.New(time.Since(last)),
		}
		issued, last = next, time.Now()
		req := &xdsv1.LoadStatsRequest{ClusterStats: []*xdsv1.ClusterStats{stats}}
		if news := c.news(); news.GetHome() != told || len(news.GetFailovers()) > 0 {
			req.Node, told = xdsnode.WithNews(node, news), news.GetHome()
		}
		if stream.Send(req) != nil {
			return
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
		}
	}
}

func (c *Client) news() *apilbv1.ClientNews {
	if c.config.News == nil {
		return nil
	}
	home, failovers := c.config.News()
	c.outbox.add(failovers)
	return &apilbv1.ClientNews{Home: home, Failovers: c.outbox.send()}
}

func endpointStats(load Load) *xdsv1.UpstreamEndpointStats {
	host, port := address.Split(load.Address)
	return &xdsv1.UpstreamEndpointStats{
		Address:                 &xdsv1.Address{SocketAddress: &xdsv1.SocketAddress{Address: host, PortValue: port}},
		TotalIssuedRequests:     load.Issued,
		TotalRequestsInProgress: load.InFlight + load.Streams,
		LoadMetricStats: []*xdsv1.EndpointLoadMetricStats{{
			MetricName: xdsnode.StreamsMetric, TotalMetricValue: float64(load.Streams),
		}},
	}
}
