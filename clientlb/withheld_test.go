package clientlb_test

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
)

const things = "/apis/example.com/v1/things"

// silence makes the server take no further step with any request, as one that hangs.
func (f *fake) silence() {
	f.setBefore(func(w http.ResponseWriter, req *http.Request) bool {
		hang(w, req)
		return false
	})
}

// eachProtocol runs a test on a rig whose connections are open.
func eachProtocol(t *testing.T, test func(*testing.T, *rig)) {
	for _, protocol := range []string{"h2", "http/1.1"} {
		t.Run(protocol, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				r := newRig(t, clientlb.Options{})
				config := r.lb.Config()
				if protocol != "h2" {
					config.NextProtos = []string{protocol}
				}
				r.client, _ = rest.HTTPClientFor(config)
				r.client.Timeout = 5 * time.Minute
				r.expect(nodePath, object("1"))
				r.sent()
				test(t, r)
			})
		})
	}
}

// discovers says that things are kept by a registry, or else by an aggregated API. It answers all else with "made".
func discovers(registry bool) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		body := "made"
		if req.URL.Path == "/apis/example.com/v1" {
			body = `{"resources":[{"name":"things","storageVersionHash":"` + map[bool]string{true: "x"}[registry] + `"}]}`
		}
		reply(200, body)(w, req)
	}
}

func TestAWriteThatMeetsASilentServerIsFinishedElsewhere(t *testing.T) {
	for _, write := range [][2]string{{"POST", podsPath}, {"PUT", podPath}, {"PATCH", podPath + "/status"}, {"DELETE", podPath}, {"POST", podPath + "/eviction"}, {"POST", things}} {
		for _, body := range []func() io.Reader{func() io.Reader { return strings.NewReader("body") }, func() io.Reader { return io.MultiReader(strings.NewReader("body")) }} {
			eachProtocol(t, func(t *testing.T, r *rig) {
				r.setAll(discovers(true))
				// It wakes later, and goes on with what it has.
				var got atomic.Int64
				r.a.setBefore(func(_ http.ResponseWriter, req *http.Request) bool {
					time.Sleep(2 * time.Second)
					if _, err := io.ReadAll(req.Body); err == nil && req.Method != http.MethodGet {
						got.Add(1)
					}
					return false
				})
				start := time.Now()
				if text, err := r.do(write[0], write[1], body()); text != "made" || time.Since(start) > 300*time.Millisecond {
					t.Errorf("%s: got %q, %v after %v", write, text, err, time.Since(start))
				}
				time.Sleep(time.Minute)
				if seen := r.b.seen(); got.Load() != 0 || seen[len(seen)-1] != write[0]+" body" {
					t.Errorf("%s: the first server read %d whole writes, and the second saw %q", write, got.Load(), seen)
				}
			})
		}
	}
}

func TestAWriteThatNeedsNoBodyIsInDoubtOnceItsHeadersLeave(t *testing.T) {
	for _, write := range [][3]string{{"DELETE", podPath, ""}, {"POST", podPath + "/proxy/x", "body"}, {"POST", things, "body"}} {
		eachProtocol(t, func(t *testing.T, r *rig) {
			r.setAll(discovers(false))
			r.a.setBefore(func(w http.ResponseWriter, req *http.Request) bool {
				if req.Method != http.MethodGet {
					if req.Header.Get("Expect") != "" || req.ContentLength != int64(len(write[2])) {
						t.Errorf("%s came with %v", write, req.Header)
					}
					r.a.silence()
					_, _ = io.ReadAll(req.Body)
					hang(w, req)
				}
				return req.Method == http.MethodGet
			})
			if _, err := r.do(write[0], write[1], strings.NewReader(write[2])); !clientlb.IsOutcomeUnknown(err) {
				t.Errorf("%s: got %v", write, err)
			}
			expectSeen(t, r.b)
		})
	}
}

func TestTheOnlyServerGetsTheBodyAtOnce(t *testing.T) {
	simulate(t, func(t *testing.T) {
		f := newFake(t, "127.0.0.1")
		var asked atomic.Bool
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{Got100Continue: func() { asked.Store(true) }})
		req, _ := http.NewRequestWithContext(ctx, http.MethodPost, f.URL+podsPath, strings.NewReader("body"))
		resp, err := open(t, configFor(f.URL), clientlb.Options{}).client.Do(req)
		if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
		if asked.Load() {
			t.Error("it had to ask")
		}
	})
}

func TestWritesGoThroughAGatewayThatNeverAsks(t *testing.T) {
	for name, refuses := range map[string]bool{"it waits": false, "it answers 417": true} {
		simulate(t, func(t *testing.T) {
			listener, r := listen(), newRig(t, clientlb.Options{})
			defer listener.Close()
			bodies := make(chan string, 10)
			go serveWithoutAsking(tls.NewListener(listener, ca.Config(ca.Issue("gateway", "127.0.0.1"))), refuses, bodies)
			// The other server is only a last resort.
			r = open(t, configFor(r.a.URL), clientlb.Options{Servers: []string{"https://" + listener.Addr().String()}})
			defer r.client.CloseIdleConnections()
			for _, limit := range []time.Duration{400 * time.Millisecond, 10 * time.Millisecond} {
				start := time.Now()
				if got, err := r.do(http.MethodPost, podsPath, strings.NewReader("body")); got != "gateway" || time.Since(start) > limit {
					t.Errorf("%s: got %q, %v after %v", name, got, err, time.Since(start))
				}
			}
			if len(bodies) != 2 || <-bodies != "body" {
				t.Errorf("%s: it got %d bodies", name, len(bodies))
			}
		})
	}
}

func TestServersThatTurnEveryWriteAwayLateGetLittleMoreLoad(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		var writes atomic.Int64
		for _, f := range []*fake{r.a, r.b, r.c} {
			f.setBefore(func(w http.ResponseWriter, req *http.Request) bool {
				if req.Method == http.MethodPost {
					writes.Add(1)
					after(300*time.Millisecond, reply(410, ""))(w, req)
				}
				return req.Method != http.MethodPost
			})
		}
		for range 100 {
			_, _ = r.do(http.MethodPost, podsPath, strings.NewReader("body"))
		}
		// The detector's own are one in ten messages, one in 5 s, and a few at the start.
		if pings := r.a.pinged() + r.b.pinged() + r.c.pinged(); writes.Load() > 104+4 || pings > 10+6+10 {
			t.Errorf("100 writes cost %d requests and %d pings", writes.Load(), pings)
		}
	})
}

// serveWithoutAsking speaks HTTP/1.1, and knows nothing of 100 Continue.
func serveWithoutAsking(listener net.Listener, refuses bool, bodies chan<- string) {
	for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
		go func() {
			defer conn.Close()
			in := bufio.NewReader(conn)
			for req, err := http.ReadRequest(in); err == nil; req, err = http.ReadRequest(in) {
				if refuses && req.Header.Get("Expect") != "" {
					fmt.Fprint(conn, "HTTP/1.1 417 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
					return
				}
				if body, err := io.ReadAll(req.Body); err == nil && req.Method == http.MethodPost {
					bodies <- string(body)
				}
				fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\ngateway")
			}
		}()
	}
}

func TestAWithheldWriteFailsPromptlyWhenAllServersDie(t *testing.T) {
	eachProtocol(t, func(t *testing.T, r *rig) {
		time.AfterFunc(50*time.Millisecond, func() {
			for _, f := range []*fake{r.a, r.b, r.c} {
				f.Listener.Close()
				f.CloseClientConnections()
			}
		})
		r.a.setBefore(func(http.ResponseWriter, *http.Request) bool {
			time.Sleep(100 * time.Millisecond)
			return false
		})
		start := time.Now()
		if _, err := r.do(http.MethodPost, podsPath, strings.NewReader("body")); err == nil || clientlb.IsOutcomeUnknown(err) || time.Since(start) > 2*time.Second {
			t.Errorf("got %v after %v", err, time.Since(start))
		}
	})
}

func TestAReviewIsRepeatedLikeARead(t *testing.T) {
	for _, fault := range []http.HandlerFunc{abort, hang, reply(500, "")} {
		eachProtocol(t, func(t *testing.T, r *rig) {
			r.a.set(fault)
			if got, err := r.do(http.MethodPost, "/apis/authentication.k8s.io/v1/tokenreviews", strings.NewReader("body")); got != object("1") {
				t.Errorf("got %q, %v", got, err)
			}
			expectSeen(t, r.b, "POST body")
		})
	}
}
