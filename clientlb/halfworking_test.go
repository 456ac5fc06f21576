package clientlb_test

import (
	"bufio"
	"crypto/sha1"
	"encoding/base64"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
)

const (
	noWebhook = `{"code":500,"message":"Internal error occurred: failed calling webhook \"w\": connection refused"}`
	created   = `{"kind":"Pod"}`
)

// create returns the body of the answer.
func (r *rig) create() string {
	text, err := r.do(http.MethodPost, podsPath, strings.NewReader(`{}`))
	if err != nil {
		return err.Error()
	}
	return text
}

func TestManyWritesAtOnceGetRoundAWebhookThatOneServerCannotCall(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.setAll(after(5*time.Millisecond, reply(201, created)))
		r.a.set(reply(500, noWebhook))
		var writes sync.WaitGroup
		for range 50 {
			writes.Go(func() {
				got := r.create()
				if got != created {
					t.Errorf("got %s", got)
				}
			})
		}
		writes.Wait()
		if applied := len(r.b.seen()) + len(r.c.seen()); applied != 50 || len(r.logged(`"cause"="webhook"`)) != 1 || r.lb.Status().Preferred != r.b.URL {
			t.Errorf("%d were applied, the client prefers %s, and the log has %q", applied, r.lb.Status().Preferred, r.logged(""))
		}
	})
}

func TestAWebhookThatFailsForAllMovesNothing(t *testing.T) {
	for _, share := range []float64{1, 0.5} {
		simulate(t, func(t *testing.T) {
			r, random := newRig(t, clientlb.Options{}), rand.New(rand.NewPCG(1, 0))
			r.setAll(func(w http.ResponseWriter, req *http.Request) {
				if random.Float64() < share {
					reply(500, noWebhook)(w, req)
				}
			})
			for range 500 {
				r.create()
			}
			if sent := r.sent(); share == 1 && sent > 550 || len(r.logged("")) > 0 {
				t.Errorf("with %v failing, 500 writes cost %d, and the log has %q", share, sent, r.logged(""))
			}
		})
	}
}

func TestADenialByAdmissionIsFinal(t *testing.T) {
	for _, code := range []int{400, 401, 403, 404, 429, 500} {
		simulate(t, func(t *testing.T) {
			denial := fmt.Sprintf(`{"code":%d,"message":"admission webhook \"w\" denied the request: failed calling webhook \"x\""}`, code)
			r := newRig(t, clientlb.Options{})
			r.a.set(reply(code, denial))
			for range 10 {
				got := r.create()
				if got != denial {
					t.Fatalf("got %s", got)
				}
			}
			expectSeen(t, r.b)
			expectSeen(t, r.c)
		})
	}
}

// bookmarker serves the watches of a resource that changes each second, though never for them.
func bookmarker(born time.Time) http.HandlerFunc {
	return watchesOr(func(w http.ResponseWriter, req *http.Request) {
		gap := map[bool]time.Duration{true: 2 * time.Second, false: time.Minute}[req.URL.Query().Get("timeoutSeconds") == "4"]
		for http.NewResponseController(w).Flush() == nil {
			select {
			case <-time.After(gap):
				fmt.Fprint(w, event("BOOKMARK", strconv.Itoa(5+int(time.Since(born).Seconds()))))
			case <-req.Context().Done():
				return
			}
		}
	}, reply(200, object("5")))
}

func TestComparisonsCostOneAMinuteForEachResource(t *testing.T) {
	const minutes = 10
	for _, watches := range []int{1, 3, 50} {
		simulate(t, func(t *testing.T) {
			r := newRig(t, clientlb.Options{})
			r.client.Timeout = 0
			r.setAll(bookmarker(time.Now()))
			for range watches {
				r.watchMany(1)
				time.Sleep(time.Minute / time.Duration(watches))
			}
			r.sent()
			time.Sleep(minutes * time.Minute)
			sent := r.sent()
			t.Logf("%d watches: %d comparisons in %d minutes", watches, sent, minutes)
			if sent > minutes || watches == 1 && sent == 0 || len(r.logged("")) > 0 {
				t.Errorf("that is too many or none, or the log has %q", r.logged(""))
			}
		})
	}
}

func TestAQuietWatchLeavesAStuckCache(t *testing.T) {
	for _, stuck := range []time.Duration{time.Second, 59 * time.Second, 61 * time.Second, 75 * time.Second, 200 * time.Second} {
		simulate(t, func(t *testing.T) {
			r, changed := newRig(t, clientlb.Options{}), new(atomic.Bool)
			r.client.Timeout = 0
			r.setAll(watchesOr(func(w http.ResponseWriter, req *http.Request) {
				if changed.Load() && req.URL.Query().Get("resourceVersion") == "5" {
					then(event("MODIFIED", "6"), hang)(w, req)
				} else {
					then("", after(2*time.Second, then(event("BOOKMARK", req.URL.Query().Get("resourceVersion")), hang)))(w, req)
				}
			}, reply(200, object("6"))))
			r.a.set(watchesOr(then("", hang), reply(200, object("5"))))
			resp, err := r.client.Get(r.host + podsPath + "?watch=1&resourceVersion=5")
			if err != nil {
				t.Fatal(err)
			}
			defer resp.Body.Close()
			time.AfterFunc(stuck, func() { changed.Store(true) })
			defer time.AfterFunc(stuck+75*time.Second, func() { resp.Body.Close() }).Stop()
			line, err := bufio.NewReader(resp.Body).ReadString('\n')
			if line != event("MODIFIED", "6") || len(r.logged(`"cause"="stale"`)) != 1 {
				t.Errorf("stuck after %v: got %q, %v, and the log has %q", stuck, line, err, r.logged(""))
			}
		})
	}
}

// translates answers an exec over WebSocket as an apiserver does: it accepts, greets, and only then tells how its dial went.
func translates(channel byte, message string, wait time.Duration) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprint(conn, acceptWebSocket(req)+"\x82\x01\x01")
		time.Sleep(wait)
		fmt.Fprint(conn, webSocketMessage(channel, message))
	}
}

func acceptWebSocket(req *http.Request) string {
	sum := sha1.Sum([]byte(req.Header.Get("Sec-WebSocket-Key") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
	return "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Protocol: v5.channel.k8s.io\r\n" +
		"Sec-WebSocket-Accept: " + base64.StdEncoding.EncodeToString(sum[:]) + "\r\n\r\n"
}

func webSocketMessage(channel byte, message string) string {
	return string([]byte{0x82, 126, 0, byte(len(message) + 1), channel}) + message
}

func TestAWebSocketExecThatNeverReachedTheKubeletGoesElsewhere(t *testing.T) {
	const sending = `{"message":"Internal error occurred: error sending request: Post \"https://n:10250/exec/n/p/c\": `
	const refused, broken = sending + `dial tcp n:10250: connect: connection refused"}`, sending + `EOF"}`
	for name, row := range map[string]struct {
		a, b http.HandlerFunc
		want string
	}{
		"a dial that failed":        {translates(3, refused, 0), translates(1, "ran", time.Second), webSocketMessage(1, "ran")},
		"everywhere":                {translates(3, refused, 0), translates(3, refused, 0), webSocketMessage(3, refused)},
		"a connection that broke":   {translates(3, broken, 0), translates(1, "ran", 0), webSocketMessage(3, broken)},
		"a command that prints one": {translates(1, refused, 0), translates(1, "ran", 0), webSocketMessage(1, refused)},
	} {
		simulate(t, func(t *testing.T) {
			r := newRig(t, clientlb.Options{})
			config := r.lb.Config()
			config.NextProtos = []string{"http/1.1"}
			transport, _ := rest.TransportFor(config)
			r.setAll(row.b)
			r.a.set(row.a)
			req, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, r.host+podPath+"/exec", nil)
			req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}}
			resp, err := transport.RoundTrip(req)
			if err != nil {
				t.Fatal(err)
			}
			defer resp.Body.Close()
			got, _ := io.ReadAll(resp.Body)
			if _, writable := resp.Body.(io.Writer); string(got) != "\x82\x01\x01"+row.want || !writable {
				t.Errorf("%s: got %q", name, got)
			}
		})
	}
}
