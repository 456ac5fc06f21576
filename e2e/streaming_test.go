package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/transport/spdy"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/internal/testutil/testxds"
)

var (
	protocols = []string{"websocket", "spdy"}
	quietLog  = log.New(io.Discard, "", 0)
)

func podRequest(config *rest.Config, k *cluster.Kubelet, subresource string) *rest.Request {
	return clientFor(config).CoreV1().RESTClient().Post().Namespace(k.Namespace).Resource("pods").Name("p").SubResource(subresource)
}

// execute runs exec or attach in the pod "p" with "hello" as input, and returns the output.
func execute(t *testing.T, config *rest.Config, k *cluster.Kubelet, protocol, verb string) string {
	t.Helper()
	url := podRequest(config, k, verb).Param("command", "date").Param("stdin", "true").Param("stdout", "true").URL()
	executor, err := remotecommand.NewSPDYExecutor(config, http.MethodPost, url)
	if protocol == "websocket" {
		executor, err = remotecommand.NewWebSocketExecutor(config, http.MethodGet, url.String())
	}
	cluster.Must(t, err)
	var out strings.Builder
	cluster.Must(t, executor.StreamWithContext(t.Context(), remotecommand.StreamOptions{Stdin: strings.NewReader("hello"), Stdout: &out}))
	return out.String()
}

// forward fetches a page from the pod "p" through a forwarded port.
func forward(t *testing.T, config *rest.Config, k *cluster.Kubelet, protocol string) string {
	t.Helper()
	url := podRequest(config, k, "portforward").URL()
	dialer := must(portforward.NewSPDYOverWebsocketDialer(url, config))(t)
	if protocol == "spdy" {
		transport, upgrader, err := spdy.RoundTripperFor(config)
		cluster.Must(t, err)
		dialer = spdy.NewDialer(upgrader, &http.Client{Transport: transport}, http.MethodPost, url)
	}
	stop, ready, failed := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	defer close(stop)
	forwarder := must(portforward.NewOnAddresses(dialer, []string{"127.0.0.1"}, []string{":80"}, stop, ready, io.Discard, io.Discard))(t)
	go func() { failed <- forwarder.ForwardPorts() }()
	select {
	case <-ready:
	case err := <-failed:
		t.Fatal(err)
	}
	return must(fetch(http.DefaultClient, fmt.Sprint("http://127.0.0.1:", must(forwarder.GetPorts())(t)[0].Local)))(t)
}

// fetch returns the status and the body.
func fetch(client *http.Client, url string) (string, error) {
	resp, err := client.Get(url)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return resp.Status + " " + string(body), err
}

// webPod makes the pod "p", which serves a page.
func webPod(t *testing.T, c *cluster.Cluster) *cluster.Kubelet {
	t.Helper()
	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "from the pod") }))
	t.Cleanup(web.Close)
	k := c.Kubelet(t)
	k.Pod(t, "p", web.Listener.Addr().String(), nil)
	return k
}

// Each call starts on a dead server, and must go on to one whose address is in no certificate.
func TestStreamingCallsFailOver(t *testing.T) {
	c := shared(t)
	k := webPod(t, c)
	dead, live := testxds.Member(cluster.Address(cluster.IP(9))), testxds.Member(cluster.NewLink(t, cluster.Address(cluster.IP(9)), c.Servers[1].Address).Address)
	dead.Weight = 1 << 30
	x := testxds.Start(t, dead, live)
	config := func() *rest.Config {
		lb := cluster.Balance(t, c.Config(cluster.IP(9)+":6443"), clientlb.Options{Bootstrap: x.Bootstrap})
		cluster.Eventually(t, "it prefers the dead server", func() error { return cluster.Expect(lb.Status().Preferred == "https://"+dead.Address, "not yet") })
		return lb.Config()
	}
	for _, protocol := range protocols {
		contains(t, execute(t, config(), k, protocol, "exec"), "ran date\nhello")
		contains(t, execute(t, config(), k, protocol, "attach"), "hello")
		contains(t, forward(t, config(), k, protocol), "from the pod")
	}
	if n := k.Execs.Load(); n != 2 {
		t.Errorf("the command ran %d times, want once for each protocol", n)
	}
	logs := must(clientFor(config()).CoreV1().Pods(k.Namespace).GetLogs("p", &corev1.PodLogOptions{Follow: true}).Stream(t.Context()))(t)
	defer logs.Close()
	lines := bufio.NewReader(logs)
	contains(t, must(lines.ReadString('\n'))(t)+must(lines.ReadString('\n'))(t), "line 1\nline 2\n")
}

func TestFollowedLogEndsWhenItsServerHangs(t *testing.T) {
	c := shared(t)
	k := webPod(t, c)
	logs := must(clientFor(on(t, c, nil, c.Servers[0]).Config()).CoreV1().Pods(k.Namespace).GetLogs("p", &corev1.PodLogOptions{Follow: true}).Stream(t.Context()))(t)
	defer logs.Close()
	defer cluster.Hang.Inject(t, c.Servers[0])()
	if _, err := io.ReadAll(logs); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("the log ended with %v, want an unexpected EOF", err)
	}
}
