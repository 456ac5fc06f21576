package guest

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
)

// faultLasts is long enough to hold a renewal of the kubelet's lease, which comes every 10 s.
const faultLasts = 15 * time.Second

// auditEvent is a request of the kubelet or a pod, as an apiserver recorded it.
type auditEvent struct {
	Stage, Verb, RequestURI, UserAgent string
	SourceIPs                          []string
	ObjectRef                          struct{ Resource string }
	ResponseStatus                     struct{ Code int }
	StageTimestamp                     time.Time
}

func (n *planeNode) audit(t *testing.T, since time.Time) (events []auditEvent) {
	for line := range strings.Lines(string(cluster.Value(os.ReadFile(n.root + "/audit.log"))(t))) {
		var e auditEvent
		// The last line may be half written.
		if json.Unmarshal([]byte(line), &e) == nil && e.StageTimestamp.After(since) {
			events = append(events, e)
		}
	}
	return events
}

// outcome is what the kubelet went through.
type outcome struct {
	renewals, failedRenewals int
	// longestGap is between two renewals that succeeded.
	longestGap time.Duration
	relists    []string
	leftReady  bool
}

func (o outcome) String() string {
	return fmt.Sprintf("%d lease renewals, %d failed, longest gap %s; %d relists %v; left Ready: %t",
		o.renewals, o.failedRenewals, o.longestGap.Round(100*time.Millisecond), len(o.relists), o.relists, o.leftReady)
}

func (o outcome) wantUnharmed(t *testing.T) {
	t.Helper()
	if o.renewals == 0 || o.failedRenewals > 0 || len(o.relists) > 0 || o.leftReady {
		t.Errorf("the kubelet noticed: %s", o)
	}
}

func (p *plane) readySince(t *testing.T) time.Time {
	t.Helper()
	for _, c := range cluster.Value(p.live().Admin.CoreV1().Nodes().Get(t.Context(), nodeName, metav1.GetOptions{}))(t).Status.Conditions {
		if c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue {
			return c.LastTransitionTime.Time
		}
	}
	return time.Time{}
}

// awaitRenewal waits for the kubelet to renew its lease once more.
func (p *plane) awaitRenewal(t *testing.T) {
	t.Helper()
	renewed := func() time.Time {
		return cluster.Value(p.live().Admin.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(t.Context(), nodeName, metav1.GetOptions{}))(t).Spec.RenewTime.Time
	}
	before := renewed()
	eventually(t, "the kubelet renews its lease", func() error { return cluster.Expect(!renewed().Equal(before), "it has not since %s", before) })
}

// observe tells what some trouble does to the kubelet, from its journal and the apiservers' audit logs.
func (p *plane) observe(t *testing.T, m *machine, trouble func()) (o outcome) {
	ready, start := p.readySince(t), time.Now()
	m.run(t, "journalctl -n 1 --cursor-file /run/cursor >/dev/null")
	trouble()
	p.awaitRenewal(t)
	o.leftReady = ready.IsZero() || !p.readySince(t).Equal(ready)
	for line := range strings.Lines(cluster.Value(m.try("journalctl -u kubelet -o cat --after-cursor \"$(cat /run/cursor)\"; rm /run/cursor"))(t)) {
		if lower := strings.ToLower(line); strings.Contains(lower, "failed to update lease") || strings.Contains(lower, "failed to ensure lease") {
			o.failedRenewals++
			t.Log(line)
		}
	}
	var renewals []time.Time
	for _, n := range p.all {
		for _, e := range n.audit(t, start) {
			switch {
			case strings.HasSuffix(e.RequestURI, "limit=1"):
				// The proxy asks in this way for etcd's revision.
			case e.Stage == "RequestReceived" && (e.Verb == "list" || strings.Contains(e.RequestURI, "sendInitialEvents=true")):
				o.relists = append(o.relists, e.ObjectRef.Resource)
			case e.Stage == "ResponseComplete" && e.Verb == "update" && e.ObjectRef.Resource == "leases" && e.ResponseStatus.Code == 200:
				renewals = append(renewals, e.StageTimestamp)
			}
		}
	}
	slices.SortFunc(renewals, time.Time.Compare)
	for i := 1; i < len(renewals); i++ {
		o.longestGap = max(o.longestGap, renewals[i].Sub(renewals[i-1]))
	}
	o.renewals = len(renewals)
	t.Log(o)
	return o
}

// harass has each apiserver in turn hung, black-holed, killed, and replaced at a new address.
func (p *plane) harass(t *testing.T) {
	for _, n := range p.nodes {
		for _, fault := range []cluster.Fault{cluster.Hang, cluster.BlackHole} {
			t.Log(time.Now().Format(time.TimeOnly), fault.Name, n.Name)
			heal := fault.Inject(t, n.APIServer)
			cluster.Sleep(t, faultLasts)
			heal()
		}
	}
	for i, n := range p.nodes {
		if i == len(p.nodes)-1 {
			// No server can resume a watch from before its own start, and a quiet watch gets a newer version only once a minute.
			cluster.Sleep(t, 65*time.Second-faultLasts)
		}
		t.Log(time.Now().Format(time.TimeOnly), "kill", n.Name)
		n.kill()
		cluster.Sleep(t, faultLasts)
		p.nodes[i] = p.add(t, newest())
		p.startXDS(t, p.nodes[i])
	}
}
