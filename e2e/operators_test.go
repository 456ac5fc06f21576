package e2e

import (
	"crypto/rand"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/traffic"
)

// language is a Kubernetes client that is not in Go, and a small operator in testdata/clients that uses it.
//
// An operator takes the namespace of a run's stamp, a namespace to create ConfigMaps in, and a name for their tokens. It watches
// the stamp, reads it five times a second, and creates one ConfigMap after another. It prints these, with times in Unix milliseconds:
//
//	record event  TIME STAMP
//	record read   END  STAMP START [ERROR]
//	record create END  TOKEN START [ERROR]
type language struct {
	program programs.Name
	source  string
}

var languages = []language{
	{programs.Fabric8, "Fabric8.java"},
	{programs.Java, "Official.java"},
	{programs.Python, "official.py"},
	{programs.JavaScript, "official.cjs"},
	{programs.Kopf, "kopf_operator.py"},
}

type foreignOperator struct{ *cluster.Process }

// start runs the operator under a command, such as env, and with no kubeconfig but what that gives it.
func (l language) start(t *testing.T, way string, under []string, stamps, creates string) foreignOperator {
	t.Helper()
	name := string(l.program) + "-" + way
	return foreignOperator{cluster.Spawn(t, name, slices.Concat(
		[]string{"env", "-u", "KUBECONFIG", "-u", "KUBERNETES_SERVICE_HOST", "HOME=" + cluster.Dir(t), "TMPDIR=" + cluster.Dir(t)}, under,
		[]string{cluster.Program(t, l.program), filepath.Join("testdata", "clients", l.source), stamps, creates, name},
	)...)}
}

// record returns what the operator has printed, for the judge.
func (o foreignOperator) record(t *testing.T) traffic.Record {
	t.Helper()
	number := func(text string) int64 { return must(strconv.ParseInt(text, 10, 64))(t) }
	r := traffic.Record{Group: o.Name}
	for line := range strings.Lines(o.Log()) {
		fields := strings.Fields(line)
		if len(fields) < 4 || fields[0] != "record" || !strings.HasSuffix(line, "\n") {
			continue
		}
		kind, end, value := fields[1], time.UnixMilli(number(fields[2])), fields[3]
		if kind == "event" {
			r.Events = append(r.Events, traffic.Event{At: end, Stamped: end, Stamp: number(value)})
			r.InformerStart = r.Events[0].At
			continue
		}
		op := traffic.Op{Start: time.UnixMilli(number(fields[4])), End: end, Err: strings.Join(fields[5:], " ")}
		if kind == "read" {
			op.Stamp = number(value)
		} else {
			op.Token, op.Unknown = value, strings.Contains(op.Err, "424") || strings.Contains(op.Err, "OutcomeUnknown")
		}
		r.Ops = append(r.Ops, op)
	}
	slices.SortStableFunc(r.Ops, func(a, b traffic.Op) int { return a.End.Compare(b.End) })
	return r
}

// awaitOperators waits until each has had an event, a good read and a good create since now.
func awaitOperators(t *testing.T, operators ...foreignOperator) {
	t.Helper()
	since := time.Now()
	for _, o := range operators {
		o.Await(t, "works", func() error {
			r, log := o.record(t), o.Log()
			did := func(create bool) bool {
				return slices.ContainsFunc(r.Ops, func(op traffic.Op) bool { return op.Start.After(since) && op.Err == "" && (op.Token != "") == create })
			}
			watches := len(r.Events) > 0 && r.Events[len(r.Events)-1].At.After(since)
			return cluster.Expect(watches && did(false) && did(true), "its log ends:\n%s", log[max(len(log)-2000, 0):])
		})
	}
}

// adminAccount returns a new token of a ServiceAccount that may do anything. Each token is a caller of its own to a proxy.
func adminAccount(t *testing.T, c *cluster.Cluster, namespace string) func() string {
	t.Helper()
	must(c.Servers[0].Admin.RbacV1().ClusterRoleBindings().Create(t.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: namespace},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
		Subjects:   []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: namespace, Name: "operator"}},
	}, metav1.CreateOptions{}))(t)
	return func() string { return token(t, c, namespace, "operator") }
}

const podAccountDir = "/var/run/secrets/kubernetes.io/serviceaccount"

// accountVolume is a ServiceAccount's folder.
type accountVolume string

// newAccountVolume lays one out as a kubelet does.
func newAccountVolume(t *testing.T, namespace, token string, ca []byte) accountVolume {
	t.Helper()
	v := accountVolume(cluster.Dir(t))
	v.project(t, namespace, token, ca)
	for _, name := range []string{"namespace", "token", "ca.crt"} {
		cluster.Must(t, os.Symlink(filepath.Join("..data", name), filepath.Join(string(v), name)))
	}
	return v
}

// project replaces every file at once, and removes the old ones, as a kubelet does for each new token.
func (v accountVolume) project(t *testing.T, namespace, token string, ca []byte) {
	t.Helper()
	dir, link := filepath.Join(string(v), "..at-"+rand.Text()), filepath.Join(string(v), "..data")
	cluster.Must(t, os.Mkdir(dir, 0o755))
	for name, text := range map[string][]byte{"namespace": []byte(namespace), "token": []byte(token), "ca.crt": ca} {
		cluster.Must(t, os.WriteFile(filepath.Join(dir, name), text, 0o644))
	}
	old, err := os.Readlink(link)
	cluster.Must(t, os.Symlink(filepath.Base(dir), link+"_tmp"))
	cluster.Must(t, os.Rename(link+"_tmp", link))
	if err == nil {
		cluster.Must(t, os.RemoveAll(filepath.Join(string(v), old)))
	}
}

// pod returns a command that runs another with in-cluster config, in a mount namespace of its own.
func (v accountVolume) pod(t *testing.T, server string) []string {
	t.Helper()
	if result := cluster.Command(t, "unshare", "--mount", "true"); result.Code != 0 {
		cluster.Lacks(t, "a pod's files need a mount namespace: %s", result.Stderr)
	}
	const script = `mount -n -t tmpfs none /var/run; mkdir -p "$0"; mount -n --bind "$1" "$0"; shift; exec "$@"`
	host, port, _ := net.SplitHostPort(server)
	return []string{
		"env", "KUBERNETES_SERVICE_HOST=" + host, "KUBERNETES_SERVICE_PORT=" + port,
		"unshare", "--mount", "--propagation", "private", "sh", "-ec", script, podAccountDir, string(v),
	}
}
