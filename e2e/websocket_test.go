package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/websocket"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

var webSocketFormats = []string{runtime.ContentTypeJSON, runtime.ContentTypeProtobuf}

type webSocketMessage struct {
	opcode byte
	data   string
	at     time.Time
}

// webSocketWatch keeps every message of a watch over WebSocket, until that ends.
type webSocketWatch struct {
	format   string
	mu       sync.Mutex
	messages []webSocketMessage
	ended    bool
}

func watchOverWebSocket(t *testing.T, config *rest.Config, format, path string) *webSocketWatch {
	t.Helper()
	dial := must(websocket.NewConfig(strings.Replace(config.Host, "https", "wss", 1)+path, config.Host))(t)
	dial.TlsConfig, dial.Header = must(rest.TLSConfigFor(config))(t), http.Header{"Authorization": {"Bearer " + config.BearerToken}, "Accept": {format}}
	conn := must(dial.DialContext(t.Context()))(t)
	w := &webSocketWatch{format: format}
	keep := websocket.Codec{Unmarshal: func(data []byte, opcode byte, _ any) error {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.messages = append(w.messages, webSocketMessage{opcode, string(data), time.Now()})
		return nil
	}}
	var reading sync.WaitGroup
	reading.Go(func() {
		for err := error(nil); err == nil; {
			err = keep.Receive(conn, nil)
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		w.ended = true
	})
	t.Cleanup(func() { conn.Close(); reading.Wait() })
	return w
}

func (w *webSocketWatch) soFar() (messages []webSocketMessage, ended bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clip(w.messages), w.ended
}

// awaitEnd returns each message, with its opcode.
func (w *webSocketWatch) awaitEnd(t *testing.T) (all []string) {
	t.Helper()
	cluster.Eventually(t, "the watch ends", func() error { _, ended := w.soFar(); return cluster.Expect(ended, "it is open") })
	messages, _ := w.soFar()
	for _, m := range messages {
		all = append(all, fmt.Sprintf("%d %q", m.opcode, m.data))
	}
	return all
}

// stamps decodes the messages as client-go would. One that is not of a stamp fails the test.
func (w *webSocketWatch) stamps(t *testing.T) (events []traffic.Event) {
	t.Helper()
	info, _ := runtime.SerializerInfoForMediaType(scheme.Codecs.SupportedMediaTypes(), w.format)
	messages, _ := w.soFar()
	for _, m := range messages {
		var event metav1.WatchEvent
		var stamp corev1.ConfigMap
		cluster.Must(t, runtime.DecodeInto(info.StreamSerializer, []byte(m.data), &event))
		cluster.Must(t, runtime.DecodeInto(info.Serializer, event.Object.Raw, &stamp))
		events = append(events, traffic.Event{At: m.at, Stamped: m.at, Stamp: must(strconv.ParseInt(stamp.Data["n"], 10, 64))(t)})
	}
	return events
}

func TestAWatchOverWebSocketIsAsAnApiserversOwn(t *testing.T) {
	c := shared(t)
	proxy, namespace := readingOn(t, c, nil), c.Namespace(t)
	configMaps := c.Servers[0].Admin.CoreV1().ConfigMaps(namespace)
	start := must(configMaps.List(t.Context(), metav1.ListOptions{}))(t).ResourceVersion
	// Each of these has another form of a frame's length.
	for _, size := range []int{1, 1000, 500_000} {
		object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("of-", size)}, Data: map[string]string{"x": strings.Repeat("é", size)}}
		must(configMaps.Create(t.Context(), object, metav1.CreateOptions{}))(t)
	}
	cluster.Must(t, configMaps.Delete(t.Context(), "of-1", metav1.DeleteOptions{}))
	type pair struct{ direct, read *webSocketWatch }
	pairs := map[string]pair{}
	for _, format := range webSocketFormats {
		for _, query := range []string{"resourceVersion=" + start, "fieldSelector=metadata.name%3Dof-1000"} {
			path := "/api/v1/namespaces/" + namespace + "/configmaps?watch=true&timeoutSeconds=5&" + query
			pairs[format+" "+query] = pair{watchOverWebSocket(t, c.Config(c.Servers[0].Address), format, path), watchOverWebSocket(t, proxy.Config(), format, path)}
		}
	}
	for name, p := range pairs {
		if want, got := p.direct.awaitEnd(t), p.read.awaitEnd(t); len(want) == 0 || !slices.Equal(got, want) {
			t.Errorf("%s: got %d messages, want %d:\n%.300s\n%.300s", name, len(got), len(want), got, want)
		}
	}
}

func TestAWatchOverWebSocketGoesOnThroughEachFault(t *testing.T) {
	c := shared(t)
	for _, fault := range []cluster.Fault{cluster.Hang, cluster.BlackHole, cluster.Kill} {
		t.Run(fault.Name, func(t *testing.T) {
			// A new one, which gives the server no slow start after the last fault.
			x := c.XDS(t)
			run, proxy := traffic.Start(t, c), readingOn(t, c, x)
			var watches []*webSocketWatch
			for _, format := range webSocketFormats {
				watches = append(watches, watchOverWebSocket(t, proxy.Config(), format, "/api/v1/namespaces/"+run.Namespace+"/configmaps?watch=true&fieldSelector=metadata.name%3Dstamp"))
			}
			awaitStreamsOn(t, x, c.Servers[0], len(watches))
			from := time.Now()
			heal := fault.Inject(t, c.Servers[0])
			run.Outlast()
			h := run.Peek()
			for _, w := range watches {
				h.Records = append(h.Records, traffic.Record{Group: w.format, InformerStart: from, Events: w.stamps(t)})
				t.Logf("%s: the longest gap was %v", w.format, longestGap(w.stamps(t), from, h.End))
			}
			heal()
			h.Keeps(t, webSocketFormats...)
		})
	}
}

func TestAnExecSessionThatIsReadEndsWithItsServer(t *testing.T) {
	c := shared(t)
	k := webPod(t, c)
	for _, fault := range []cluster.Fault{cluster.BlackHole, cluster.Kill} {
		t.Run(fault.Name, func(t *testing.T) {
			// A new one, which gives the server no slow start after the last fault.
			x := c.XDS(t)
			config, execs := readingOn(t, c, x).Config(), k.Execs.Load()
			url := podRequest(config, k, "exec").Param("command", "cat").Param("stdin", "true").Param("stdout", "true").URL()
			executors := []remotecommand.Executor{
				must(remotecommand.NewSPDYExecutor(config, http.MethodPost, url))(t),
				must(remotecommand.NewWebSocketExecutor(config, http.MethodGet, url.String()))(t),
			}
			// It is shorter than the minute after which a WebSocket's own pings would end it.
			ctx, cancel := context.WithTimeout(t.Context(), 50*time.Second)
			var sessions sync.WaitGroup
			var ended atomic.Int32
			defer sessions.Wait()
			defer cancel()
			for _, executor := range executors {
				input, neverWritten := io.Pipe()
				defer neverWritten.Close()
				sessions.Go(func() {
					_ = executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdin: input, Stdout: io.Discard})
					ended.Add(1)
				})
			}
			cluster.Eventually(t, "both commands run", func() error { return cluster.Expect(k.Execs.Load() == execs+2, "they do not") })
			if ended.Load() > 0 {
				t.Fatal("a session ended before the fault")
			}
			from := time.Now()
			heal := fault.Inject(t, c.Servers[0])
			sessions.Wait()
			t.Logf("both had ended after %v", time.Since(from))
			if ctx.Err() != nil {
				t.Error("a session outlasted its server")
			}
			heal()
		})
	}
}
