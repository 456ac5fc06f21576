package gateway

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"time"

	"golang.org/x/net/websocket"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/wire"
)

// goodbyeTime is how long a caller has to take the end of a WebSocket.
const goodbyeTime = time.Second

// errServed tells a ReverseProxy that the response has been dealt with.
var errServed = errors.New("served over WebSocket")

// translatable reports whether a WebSocket's request means the same without its upgrade. It does not if its token is a subprotocol.
func translatable(r *http.Request) bool {
	return strings.EqualFold(r.Header.Get("Upgrade"), "websocket") &&
		!strings.Contains(strings.Join(r.Header.Values("Sec-WebSocket-Protocol"), ","), "bearer.authorization.k8s.io")
}

// watchOverWebSocket ends the WebSocket here, and asks for a plain watch, which the balancer can move.
func (f *forwarder) watchOverWebSocket(w http.ResponseWriter, r *http.Request) {
	plain := r.Clone(r.Context())
	for name := range plain.Header {
		if name == "Upgrade" || strings.HasPrefix(name, "Sec-Websocket-") {
			delete(plain.Header, name)
		}
	}
	proxy := f.proxy
	proxy.ModifyResponse = func(resp *http.Response) error {
		format := apirequest.FormatOf(resp.Header)
		if resp.StatusCode != http.StatusOK || format == nil {
			return nil
		}
		// An apiserver uses the same handler, so the handshake's rules are the same.
		websocket.Handler(func(ws *websocket.Conn) { sendEvents(r.Context(), ws, resp.Body, format) }).ServeHTTP(w, r)
		return errServed
	}
	proxy.ErrorHandler = func(w http.ResponseWriter, r *http.Request, err error) {
		if !errors.Is(err, errServed) {
			f.proxy.ErrorHandler(w, r, err)
		}
	}
	proxy.ServeHTTP(w, plain)
}

// sendEvents sends each as one message, until either side ends.
func sendEvents(ctx context.Context, ws *websocket.Conn, events io.ReadCloser, format wire.Format) {
	defer ws.Close()
	defer context.AfterFunc(ctx, func() { _ = ws.SetWriteDeadline(time.Now().Add(goodbyeTime)) })()
	go func() {
		// Reading answers the caller's pings.
		_, _ = io.Copy(io.Discard, ws)
		events.Close()
	}()
	for next := format.Frames(bufio.NewReader(events)); ; {
		frame, err := next()
		if err != nil {
			return
		}
		message, text := format.Message(frame)
		ws.PayloadType = map[bool]byte{true: websocket.TextFrame, false: websocket.BinaryFrame}[text]
		_, err = ws.Write(message)
		if err != nil {
			return
		}
	}
}
