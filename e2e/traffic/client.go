package traffic

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
)

// Mix says what a client does. A period of zero means none of that.
type Mix struct {
	ReadEvery, WriteEvery time.Duration
	// UpdateEvery is for a lease renewal and a status update, and FreshEvery for a new RoleBinding and a new CRD. Each waits for the last.
	UpdateEvery, FreshEvery time.Duration
	// CountEvery is for a patch that sets the client's counter to the next value. Each waits for the last.
	CountEvery time.Duration
	// CachedOf10 is how many of ten reads have resourceVersion=0.
	CachedOf10 int
	NoInformer bool
	// ClosedLoop makes each request wait for the last. A test with a high rate
	// needs it, or a slow machine falls ever further behind.
	ClosedLoop bool
	// ClassicList makes the informer list and then watch, instead of streaming its list.
	ClassicList bool
}

// The usual mixes.
var (
	Steady    = Mix{ReadEvery: 200 * time.Millisecond, WriteEvery: time.Second}
	Mixed     = Mix{ReadEvery: 200 * time.Millisecond, WriteEvery: time.Second, CachedOf10: 7}
	Cached    = Mix{ReadEvery: 200 * time.Millisecond, CachedOf10: 10, NoInformer: true}
	WatchOnly = Mix{}
)

// Op is one read or write.
type Op struct {
	// Token marks a write in the cluster. It is empty for a read.
	Token string `json:",omitempty"`
	// Kind is empty for a plain read, a create or a patch.
	Kind       string `json:",omitempty"`
	Start, End time.Time
	Server     string
	Err        string `json:",omitempty"`
	// Unknown means that the error says that the outcome is.
	Unknown bool `json:",omitempty"`
	// Patch means that it is a plain patch of the client's own object.
	Patch bool `json:",omitempty"`
	// Held means that it was never sent, because an earlier write to its object was in doubt.
	Held bool `json:",omitempty"`
	// Stamp is what a read saw.
	Stamp int64 `json:",omitempty"`
}

// Event is one thing that an informer saw.
type Event struct {
	At, Stamped time.Time
	Stamp       int64
	// List means that it came from a list.
	List bool `json:",omitempty"`
}

// Record is all that one client did and saw.
type Record struct {
	Group string
	// Floor is the stamp from before the client started.
	Floor  int64
	Ops    []Op
	Events []Event
	// InformerStart is zero if the client has no informer.
	InformerStart time.Time
	// Watches holds when the informer opened each.
	Watches []time.Time
	// Counted has the values that etcd stored for the client's counter, in order. Finish fills it in.
	Counted []int64 `json:",omitempty"`
}

// Client is one running client.
type Client struct {
	Group           string
	mix             Mix
	name, namespace string
	all             kubernetes.Interface
	configMaps      coreclient.ConfigMapInterface
	count           atomic.Int64
	counter         counter

	mu     sync.Mutex
	record Record
	// underWay has the start of each request that has not ended.
	underWay []time.Time
}

type answeredKey struct{}

type noteServer struct{ next http.RoundTripper }

func (n noteServer) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := n.next.RoundTrip(req)
	if server, asked := req.Context().Value(answeredKey{}).(*string); asked {
		*server = cluster.AnsweredBy(resp)
	}
	return resp, err
}

// Add starts a client. Unless the mix says otherwise, a request that stalls does not delay the next.
func (r *Run) Add(group string, config *rest.Config, mix Mix) *Client {
	config = rest.CopyConfig(config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return noteServer{next} })
	all := kubernetes.NewForConfigOrDie(config)
	c := &Client{
		Group: group, mix: mix, name: fmt.Sprintf("c%d", len(r.clients)),
		namespace: r.Namespace, all: all, configMaps: all.CoreV1().ConfigMaps(r.Namespace),
		record: Record{Group: group, Floor: r.stamped()},
	}
	// Clients are spread evenly over a period, by the golden ratio.
	phase := func(period time.Duration) time.Duration {
		return period * time.Duration(len(r.clients)*618%1000) / 1000
	}
	loop := func(period time.Duration, closed bool, do func(context.Context, *Op) error) {
		delay := phase(period)
		perform := func() { c.perform(r.ctx, do) }
		start := func() { r.running.Go(perform) }
		if closed {
			start = perform
		}
		r.running.Go(func() { every(r.ctx, delay, period, start) })
	}
	if !mix.NoInformer {
		c.record.InformerStart = time.Now()
		r.running.Go(func() { c.inform(r.ctx) })
	}
	if mix.ReadEvery > 0 {
		loop(mix.ReadEvery, mix.ClosedLoop, c.read)
	}
	if mix.WriteEvery > 0 {
		_, err := r.admin().Create(r.ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: c.name, Finalizers: []string{tokenPrefix + "start"}}}, metav1.CreateOptions{})
		cluster.Must(r.t, err)
		loop(mix.WriteEvery, mix.ClosedLoop, c.write)
	}
	if mix.UpdateEvery > 0 {
		renew, updateStatus := r.updaters(c)
		loop(mix.UpdateEvery, true, renew)
		loop(mix.UpdateEvery, true, updateStatus)
	}
	if mix.CountEvery > 0 {
		r.startCounter(c)
	}
	if mix.FreshEvery > 0 {
		loop(mix.FreshEvery, true, c.freshBinding)
		loop(mix.FreshEvery, true, c.freshCRD)
	}
	r.clients = append(r.clients, c)
	return c
}

// lastServer is the last that runs, since scenarios put their faults on the first.
func (r *Run) lastServer() *cluster.APIServer {
	running := slices.DeleteFunc(slices.Clone(r.cluster.Servers), func(s *cluster.APIServer) bool { return !s.Running() })
	return running[len(running)-1]
}

func (r *Run) admin() coreclient.ConfigMapInterface {
	return r.lastServer().Admin.CoreV1().ConfigMaps(r.Namespace)
}

// perform lets a request finish even if the run stops, so that none is left unjudged.
func (c *Client) perform(ctx context.Context, do func(context.Context, *Op) error) {
	op := Op{Start: time.Now()}
	c.mu.Lock()
	c.underWay = append(c.underWay, op.Start)
	c.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.WithValue(context.WithoutCancel(ctx), answeredKey{}, &op.Server), Timeout)
	defer cancel()
	if err := do(ctx, &op); err != nil {
		op.Err, op.Unknown = err.Error(), clientlb.IsOutcomeUnknown(err)
		op.Held = !op.Unknown && strings.Contains(op.Err, "earlier write")
	}
	op.End = time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.record.Ops = append(c.record.Ops, op)
	i := slices.Index(c.underWay, op.Start)
	c.underWay = slices.Delete(c.underWay, i, i+1)
}

// Troubled reports whether a request has failed, or one has been under way for longer than a time.
func (c *Client) Troubled(wait time.Duration) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.ContainsFunc(c.record.Ops, func(op Op) bool { return op.Err != "" }) ||
		slices.ContainsFunc(c.underWay, func(start time.Time) bool { return time.Since(start) > wait })
}

func (c *Client) read(ctx context.Context, op *Op) error {
	var options metav1.GetOptions
	if int(c.count.Add(1)*7%10) < c.mix.CachedOf10 {
		options.ResourceVersion = "0"
	}
	cm, err := c.configMaps.Get(ctx, stampName, options)
	if err == nil {
		op.Stamp, _ = parseStamp(cm)
	}
	return err
}

const tokenPrefix = "example.com/"

var writes atomic.Int64

// write makes a change that would show if it were applied twice: a create with
// a generated name, or an append to a list.
func (c *Client) write(ctx context.Context, op *Op) (err error) {
	n := writes.Add(1)
	op.Token = fmt.Sprintf("w%d", n)
	if op.Start.Unix()%2 == 0 {
		object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: c.name + "-"}, Data: map[string]string{"token": op.Token}}
		_, err = c.configMaps.Create(ctx, object, metav1.CreateOptions{})
		return err
	}
	op.Patch = true
	patch := fmt.Appendf(nil, `[{"op":"add","path":"/metadata/finalizers/-","value":"%s%s"}]`, tokenPrefix, op.Token)
	_, err = c.configMaps.Patch(ctx, c.name, types.JSONPatchType, patch, metav1.PatchOptions{})
	return err
}

// Record returns what the client has done so far.
func (c *Client) Record() Record {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.record
}

// Server names the server that answered the client's last good request.
func (c *Client) Server() string {
	for _, op := range slices.Backward(c.Record().Ops) {
		if op.Err == "" {
			return op.Server
		}
	}
	return ""
}

// AwaitServer waits until a server answers the client.
func (c *Client) AwaitServer(t cluster.T, s *cluster.APIServer) {
	t.Helper()
	cluster.Eventually(t, c.Group+" uses "+s.Name, func() error { return cluster.Expect(c.Server() == s.Name, "it uses %q", c.Server()) })
}

func (c *Client) worksSince(since time.Time, stamp int64) error {
	record := c.Record()
	if c.mix.ReadEvery > 0 && !slices.ContainsFunc(record.Ops, func(op Op) bool { return op.Token+op.Kind+op.Err == "" && op.Start.After(since) }) {
		return fmt.Errorf("no good read; the last requests were %+v", record.Ops[max(len(record.Ops)-2, 0):])
	}
	return cluster.Expect(c.mix.NoInformer || len(record.Events) > 0 && record.Events[len(record.Events)-1].Stamp > stamp, "its informer is behind")
}
