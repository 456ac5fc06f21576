package cluster

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cri-streaming/pkg/streaming/portforward"
	"k8s.io/cri-streaming/pkg/streaming/remotecommand"
)

// kubeletIP is where every kubelet listens.
const kubeletIP = "127.0.0.1"

// Kubelet stands in for a node, with the real server side of the streaming
// protocols and no container runtime. Exec prints its command and then echoes,
// attach echoes, a log counts lines, and a forwarded port leads where the test says.
type Kubelet struct {
	// Namespace holds its pods.
	Namespace string
	// Execs counts the commands run, and Tunnels the forwarded connections that are open.
	Execs, Tunnels atomic.Int64
	// Repeats counts the commands that were the same as an earlier one.
	Repeats atomic.Int64

	cluster           *Cluster
	targets, commands sync.Map
}

// Kubelet registers a node.
func (c *Cluster) Kubelet(t T) *Kubelet {
	k := &Kubelet{cluster: c, Namespace: c.Namespace(t)}
	server := httptest.NewUnstartedServer(k.routes())
	server.TLS = c.CA.Config(c.CA.Issue("system:node:"+k.Namespace, kubeletIP))
	server.StartTLS()
	t.Cleanup(func() { server.CloseClientConnections(); server.Close() })
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: k.Namespace}}
	node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: kubeletIP}}
	node.Status.DaemonEndpoints.KubeletEndpoint.Port = int32(netip.MustParseAddrPort(server.Listener.Addr().String()).Port())
	_, err := c.Servers[0].Admin.CoreV1().Nodes().Create(t.Context(), node, metav1.CreateOptions{})
	Must(t, err)
	return k
}

// Pod makes a running pod, all of whose ports lead to an address.
func (k *Kubelet) Pod(t T, name, target string, labels map[string]string) {
	k.targets.Store(name, target)
	pods := k.cluster.Servers[0].Admin.CoreV1().Pods(k.Namespace)
	pod, err := pods.Create(t.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels},
		Spec:       corev1.PodSpec{NodeName: k.Namespace, Hostname: "pod", Containers: []corev1.Container{{Name: "main", Image: "none", Stdin: true}}},
	}, metav1.CreateOptions{})
	Must(t, err)
	pod.Status.Phase = corev1.PodRunning
	_, err = pods.UpdateStatus(t.Context(), pod, metav1.UpdateOptions{})
	Must(t, err)
}

// EtcdPods makes pods as kubeadm names and labels them, and returns their portforward:// endpoints.
func (k *Kubelet) EtcdPods(t T, members ...*EtcdMember) []string {
	var endpoints []string
	for _, m := range members {
		k.Pod(t, "etcd-"+m.name, m.Address, map[string]string{"component": "etcd"})
		endpoints = append(endpoints, fmt.Sprintf("portforward://etcd-%s.%s.pod:2379", m.name, k.Namespace))
	}
	return endpoints
}

func (k *Kubelet) routes() http.Handler {
	const idle, creation = time.Minute, 10 * time.Second
	mux := http.NewServeMux()
	mux.HandleFunc("/{verb}/{namespace}/{pod}/main", func(w http.ResponseWriter, r *http.Request) {
		options, err := remotecommand.NewOptions(r)
		switch {
		case r.PathValue("verb") == "containerLogs":
			serveLog(w, r)
		case err != nil:
			http.Error(w, err.Error(), http.StatusBadRequest)
		case r.PathValue("verb") == "attach":
			remotecommand.ServeAttach(w, r, k, r.PathValue("pod"), "", "main", options, idle, creation, remotecommand.SupportedStreamingProtocols)
		default:
			remotecommand.ServeExec(w, r, k, r.PathValue("pod"), "", "main", r.URL.Query()["command"], options, idle, creation, remotecommand.SupportedStreamingProtocols)
		}
	})
	mux.HandleFunc("/portForward/{namespace}/{pod}", func(w http.ResponseWriter, r *http.Request) {
		options, err := portforward.NewV4Options(r)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		portforward.ServePortForward(w, r, k, r.PathValue("pod"), "", options, idle, creation, portforward.SupportedProtocols)
	})
	return mux
}

func serveLog(w http.ResponseWriter, r *http.Request) {
	for line := 1; line <= 3000 && r.Context().Err() == nil; line++ {
		fmt.Fprintln(w, "line", line)
		if r.URL.Query().Get("follow") != "true" || http.NewResponseController(w).Flush() != nil {
			return
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// ExecInContainer implements remotecommand.Executor.
func (k *Kubelet) ExecInContainer(ctx context.Context, pod, uid, container string, command []string, in io.Reader, out, errOut io.WriteCloser,
	tty bool, resize <-chan remotecommand.TerminalSize, _ time.Duration,
) error {
	k.Execs.Add(1)
	if _, repeated := k.commands.LoadOrStore(strings.Join(command, " "), true); repeated {
		k.Repeats.Add(1)
	}
	fmt.Fprintln(out, "ran", strings.Join(command, " "))
	return k.AttachContainer(ctx, pod, uid, container, in, out, errOut, tty, resize)
}

// AttachContainer implements remotecommand.Attacher.
func (*Kubelet) AttachContainer(_ context.Context, _, _, _ string, in io.Reader, out, _ io.WriteCloser, _ bool, _ <-chan remotecommand.TerminalSize) (err error) {
	if in != nil {
		_, err = io.Copy(out, in)
	}
	return err
}

// PortForward implements portforward.PortForwarder.
func (k *Kubelet) PortForward(ctx context.Context, pod, _ string, _ int32, stream io.ReadWriteCloser) error {
	k.Tunnels.Add(1)
	defer k.Tunnels.Add(-1)
	defer stream.Close()
	target, _ := k.targets.Load(pod)
	conn, err := (&net.Dialer{}).DialContext(ctx, "tcp", fmt.Sprint(target))
	if err != nil {
		return err
	}
	defer conn.Close()
	go func() {
		_, _ = io.Copy(conn, stream)
		conn.Close()
		// SPDY handles a stream's frames in order, so unread data would block its reset for good.
		_, _ = io.Copy(io.Discard, stream)
	}()
	_, _ = io.Copy(stream, conn)
	return nil
}
