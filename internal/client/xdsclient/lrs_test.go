package xdsclient

import (
	"context"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	lrsv3 "github.com/envoyproxy/go-control-plane/envoy/service/load_stats/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/types/known/durationpb"

	xdsv1 "github.com/apilb/apilb/proto/apilb/xds/v1"
)

const reportEvery = 30 * time.Second

type loadStream = lrsv3.LoadReportingService_StreamLoadStatsServer

type loadService func(loadStream) error

func (l loadService) StreamLoadStats(stream loadStream) error { return l(stream) }

// reportTo reports to a service, in memory, for a simulated time.
func reportTo(t *testing.T, span time.Duration, load func() []Load, service loadService) {
	reportWith(t, span, Config{Load: load}, service)
}

func reportWith(t *testing.T, span time.Duration, config Config, service loadService) {
	listener, server := bufconn.Listen(1<<16), grpc.NewServer(grpc.WaitForHandlers(true))
	lrsv3.RegisterLoadReportingServiceServer(server, service)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	conn, err := grpc.NewClient("passthrough:///lrs", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(t.Context(), span)
	defer cancel()
	New(config).report(ctx, conn, &xdsv1.Node{})
}

// accept asks for reports, and passes each one on until take returns false.
func accept(stream loadStream, take func(issued, open uint64) bool) error {
	err := stream.Send(&lrsv3.LoadStatsResponse{LoadReportingInterval: durationpb.New(reportEvery)})
	for err == nil {
		var req *lrsv3.LoadStatsRequest
		req, err = stream.Recv()
		if len(req.GetClusterStats()) > 0 {
			group := req.GetClusterStats()[0].GetUpstreamLocalityStats()[0]
			if !take(group.GetTotalIssuedRequests(), group.GetTotalRequestsInProgress()) {
				break
			}
		}
	}
	return err
}

func oneWatch() []Load { return []Load{{Address: "10.0.0.1:6443", Streams: 1}} }

func TestReportingResumesLongBeforeTheNextReportIsDue(t *testing.T) {
	for name, first := range map[string]loadService{
		"refused": func(loadStream) error { return status.Error(codes.ResourceExhausted, "full") },
		"ended":   func(stream loadStream) error { return accept(stream, func(_, _ uint64) bool { return false }) },
	} {
		synctest.Test(t, func(t *testing.T) {
			var streams, watches atomic.Uint64
			reportTo(t, time.Second, oneWatch, func(stream loadStream) error {
				if streams.Add(1) == 1 {
					return first(stream)
				}
				return accept(stream, func(_, open uint64) bool { return watches.Add(open) > 0 })
			})
			if streams.Load() != 2 || watches.Load() != 1 {
				t.Errorf("%s: %d streams, and %d watches reported anew", name, streams.Load(), watches.Load())
			}
		})
	}
}

func TestAServerThatRefusesReportsIsNotHammered(t *testing.T) {
	for code, want := range map[codes.Code]struct{ least, most int32 }{
		codes.Unimplemented:     {1, 1},
		codes.ResourceExhausted: {40, 135}, // Every 5 to 15 s, after a quicker start.
	} {
		synctest.Test(t, func(t *testing.T) {
			var streams atomic.Int32
			reportTo(t, 10*time.Minute, oneWatch, func(loadStream) error {
				streams.Add(1)
				return status.Error(code, "no")
			})
			if n := streams.Load(); n < want.least || n > want.most {
				t.Errorf("%v: %d streams, want %+v", code, n, want)
			}
		})
	}
}

func TestAReportCountsOnlyTheRequestsSinceTheLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		twoASecond := func() []Load {
			return []Load{{Address: "10.0.0.1:6443", Issued: 1000 + 2*uint64(time.Since(start).Seconds())}}
		}
		var got []uint64
		reportTo(t, 2*reportEvery+time.Second, twoASecond, func(stream loadStream) error {
			return accept(stream, func(issued, _ uint64) bool {
				got = append(got, issued)
				return true
			})
		})
		if want := []uint64{0, 60, 60}; !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}
