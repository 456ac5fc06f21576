package reader

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/websocket"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
)

const watchPath = "/api/v1/pods?watch=true&resourceVersion=5"

// webSocket returns the connection beneath it too.
func (r *rig) webSocket(path string) (*websocket.Conn, *tls.Conn, error) {
	conn := tls.Client(must(r.machine.Dial(r.t.Context(), "tcp", r.address)), &tls.Config{RootCAs: r.roots, ServerName: servingca.Name})
	r.t.Cleanup(func() { conn.NetConn().Close() })
	config := must(websocket.NewConfig("wss://"+r.address+path, "https://caller"))
	config.Header.Set("Authorization", "token")
	ws, err := websocket.NewClient(config, conn)
	return ws, conn, err
}

func (r *rig) openStreams() (n int64) {
	synctest.Wait()
	for _, s := range r.config.Pool.Status() {
		n += s.Streams
	}
	return n
}

func eventAt(version int) string {
	return fmt.Sprintf(`{"type":"ADDED","object":{"metadata":{"resourceVersion":"%d"}}}`+"\n", version)
}

func TestAWatchOverWebSocketMovesAndIsCounted(t *testing.T) {
	simulate(t, trust.SharedName, func(_ string, w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch from := req.URL.Query().Get("resourceVersion"); {
		case req.Header.Get("Upgrade") != "" || req.Header.Get("Authorization") != "token":
			w.WriteHeader(http.StatusBadRequest)
		case from == "5":
			fmt.Fprint(w, eventAt(6)+eventAt(7)+`{"type":"ADD`)
			_ = http.NewResponseController(w).Flush()
			panic(http.ErrAbortHandler)
		case from == "7":
			fmt.Fprint(w, eventAt(8))
			_ = http.NewResponseController(w).Flush()
			<-req.Context().Done()
		}
	}, func(r *rig) {
		ws, _, err := r.webSocket(watchPath)
		if err != nil {
			t.Fatal(err)
		}
		for version := 6; version <= 8; version++ {
			var got string
			err := websocket.Message.Receive(ws, &got)
			if got != eventAt(version) {
				t.Fatalf("got %q, %v; want %q", got, err, eventAt(version))
			}
		}
		open := r.openStreams()
		ws.Close()
		time.Sleep(time.Second)
		if open != 1 || r.openStreams() != 0 {
			t.Errorf("%d streams were counted, and %d are after its end", open, r.openStreams())
		}
	})
}

func TestAWatchOverWebSocketThatIsForbiddenIsNotUpgraded(t *testing.T) {
	simulate(t, trust.SharedName, func(_ string, w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }, func(r *rig) {
		c := r.client(nil, "Connection", "Upgrade", "Upgrade", "websocket")
		c.path = watchPath
		c.expect(http.MethodGet, "403")
	})
}

func TestASessionEndsWithItsServer(t *testing.T) {
	for name, dies := range map[string]bool{"it dies": true, "it falls silent": false} {
		simulate(t, trust.SharedName, func(_ string, w http.ResponseWriter, req *http.Request) {
			websocket.Handler(func(ws *websocket.Conn) {
				_, _ = io.CopyN(ws, ws, 1)
				if !dies {
					_, _ = io.Copy(io.Discard, ws)
				}
			}).ServeHTTP(w, req)
		}, func(r *rig) {
			ws, conn, err := r.webSocket(podPath + "/exec")
			if err != nil {
				t.Fatal(err)
			}
			time.Sleep(time.Minute)
			if r.openStreams() != 0 {
				t.Errorf("%s: a drain would wait for it", name)
			}
			must(ws.Write([]byte("x")))
			if !dies {
				r.silent.Store("home", true)
			}
			must(0, conn.SetDeadline(time.Now().Add(15*time.Second)))
			got, err := io.ReadAll(ws)
			synctest.Wait()
			// It would stay a user if the proxy kept the caller's half open.
			users := len(r.config.Pool.Servers()[0].Users()) + len(r.config.Pool.Servers()[1].Users())
			if string(got) != "x" || errors.Is(err, os.ErrDeadlineExceeded) || users != 0 {
				t.Errorf("%s: got %q, %v, and %d sessions are left", name, got, err, users)
			}
		})
	}
}
