package e2e

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

// backend serves a webhook or an aggregated API, and returns its host and port.
func backend(t *testing.T, c *cluster.Cluster, name string, handler http.HandlerFunc) (host, port string) {
	address := cluster.Address(cluster.IP(6))
	host, port, _ = net.SplitHostPort(address)
	s := &httptest.Server{
		Listener: must(net.Listen("tcp", address))(t), TLS: c.CA.Config(c.CA.Issue("backend", host, name)),
		Config: &http.Server{Handler: handler, ErrorLog: log.New(io.Discard, "", 0)},
	}
	s.StartTLS()
	t.Cleanup(s.Close)
	return host, port
}

// post makes an object, and deletes it after the test.
func post(t *testing.T, c *cluster.Cluster, path, name, object string) {
	t.Helper()
	client := c.Servers[0].Admin.Discovery().RESTClient()
	cluster.Must(t, client.Post().AbsPath(path).SetHeader("Content-Type", "application/json").Body([]byte(object)).Do(t.Context()).Error())
	t.Cleanup(func() { cluster.Must(t, client.Delete().AbsPath(path, name).Do(context.Background()).Error()) })
}

func TestAnswersThatAnyServerWouldGiveMoveNothing(t *testing.T) {
	c := shared(t)
	ctx, namespace, ca := t.Context(), c.Namespace(t), base64.StdEncoding.EncodeToString(c.CA.Cert)
	expectNoBlame := func(t *testing.T, lb *clientlb.Balancer) {
		t.Helper()
		for _, s := range lb.Status().Servers {
			// A busy machine can make a server slow, but nothing else.
			if s.Health != clientlb.Healthy && !strings.HasPrefix(s.Reason, "slow") && !strings.HasPrefix(s.Reason, "suspect") {
				t.Errorf("%+v", s)
			}
		}
	}

	t.Run("a webhook's 429", func(t *testing.T) {
		host, port := backend(t, c, "webhook", func(w http.ResponseWriter, r *http.Request) {
			var review admissionv1.AdmissionReview
			if json.NewDecoder(r.Body).Decode(&review) == nil {
				review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Result: &metav1.Status{Code: http.StatusTooManyRequests}}
				_ = json.NewEncoder(w).Encode(review)
			}
		})
		post(t, c, "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", namespace, fmt.Sprintf(`{"metadata":{"name":%q},"webhooks":[{
"name":"busy.example.com","sideEffects":"None","admissionReviewVersions":["v1"],"clientConfig":{"url":"https://%s:%s","caBundle":%q},
"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":%[1]q}},
"rules":[{"apiGroups":[""],"apiVersions":["v1"],"operations":["CREATE"],"resources":["secrets"]}]}]}`, namespace, host, port, ca))
		lb := on(t, c, nil, c.Servers[0])
		client, refused := clientFor(lb.Config()), 0
		cluster.Eventually(t, "the webhook has refused many", func() error {
			err := client.CoreV1().RESTClient().Post().Namespace(namespace).Resource("secrets").SetHeader("Content-Type", "application/json").
				Body([]byte(`{"metadata":{"generateName":"s-"}}`)).Do(ctx).Error()
			if apierrors.IsTooManyRequests(err) {
				refused++
			}
			return cluster.Expect(refused >= 10, "got %v", err)
		})
		expectNoBlame(t, lb)
	})

	t.Run("caches that are starting", func(t *testing.T) {
		lb := on(t, c, nil, c.Servers[0])
		var paths []string
		for range 5 {
			paths = append(paths, "/apis/"+define(t, c, nil).Group+"/v1/things")
		}
		client := clientFor(lb.Config()).Discovery().RESTClient()
		var watching sync.WaitGroup
		for _, path := range paths {
			watching.Go(func() {
				if body, err := client.Get().AbsPath(path).Param("watch", "1").MaxRetries(0).Stream(ctx); err == nil {
					body.Close()
				}
			})
		}
		watching.Wait()
		expectNoBlame(t, lb)
	})

	t.Run("a cache that can never start", func(t *testing.T) {
		resource := define(t, c, func(definition []byte) []byte {
			return bytes.Replace(definition, []byte(`"versions":[`), fmt.Appendf(nil, `"conversion":{"strategy":"Webhook","webhook":{"conversionReviewVersions":["v1"],
"clientConfig":{"url":"https://%s"}}},"versions":[{"name":"v2","served":true,"storage":false,"schema":{"openAPIV3Schema":{"type":"object"}}},`, cluster.Address(cluster.IP(9))), 1)
		})
		must(c.Etcd.Members[0].Client.Put(ctx, "/registry/"+resource.Group+"/things/old", string(must(thing(resource, "old").MarshalJSON())(t))))(t)
		lb := on(t, c, nil, c.Servers[0])
		for _, config := range []*rest.Config{c.Config(c.Servers[0].Address), lb.Config()} {
			err := clientFor(config).Discovery().RESTClient().Get().AbsPath("/apis", resource.Group, "v2/things").
				Param("resourceVersion", "0").Param("limit", "500").MaxRetries(0).Do(ctx).Error()
			if !strings.Contains(fmt.Sprint(err), "conversion webhook") || apierrors.IsTooManyRequests(err) {
				t.Errorf("got %v, want the webhook's failure at once", err)
			}
		}
		expectNoBlame(t, lb)
	})

	t.Run("an aggregated API that fails", func(t *testing.T) {
		group := namespace + ".example.com"
		host, port := backend(t, c, "api."+namespace+".svc", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			switch path.Base(r.URL.Path) {
			case "down":
				w.WriteHeader(http.StatusServiceUnavailable)
			case "busy":
				w.Header().Set("X-Kubernetes-PF-FlowSchema-UID", "its own")
				http.Error(w, "Too many requests, please try again later.", http.StatusTooManyRequests)
			case "reset":
				fmt.Fprint(w, `{"kind":`)
				_ = http.NewResponseController(w).Flush()
				panic(http.ErrAbortHandler)
			case "v1":
				fmt.Fprintf(w, `{"kind":"APIResourceList","apiVersion":"v1","groupVersion":"%s/v1","resources":[]}`, group)
			default:
				http.NotFound(w, r)
			}
		})
		post(t, c, "/api/v1/namespaces/"+namespace+"/services", "api", fmt.Sprintf(`{"metadata":{"name":"api"},"spec":{"type":"ExternalName","externalName":%q}}`, host))
		post(t, c, "/apis/apiregistration.k8s.io/v1/apiservices", "v1."+group, fmt.Sprintf(`{"metadata":{"name":"v1.%s"},"spec":{"group":%[1]q,"version":"v1",
"groupPriorityMinimum":1,"versionPriority":1,"caBundle":%q,"service":{"namespace":%q,"name":"api","port":%s}}}`, group, ca, namespace, port))
		for _, s := range c.Servers {
			cluster.Eventually(t, s.Name+" reaches it", func() error {
				return s.Admin.Discovery().RESTClient().Get().AbsPath("/apis", group, "v1").Do(ctx).Error()
			})
		}
		lb := on(t, c, nil, c.Servers[0])
		client := clientFor(lb.Config()).Discovery().RESTClient()
		for _, name := range []string{"down", "busy", "reset"} {
			for range 10 {
				if client.Get().AbsPath("/apis", group, "v1/things", name).MaxRetries(0).Do(ctx).Error() == nil {
					t.Fatalf("%s did not fail", name)
				}
			}
			expectNoBlame(t, lb)
		}
	})
}

func TestAnswersThatNeverTouchedEtcdDoNotHideItsLoss(t *testing.T) {
	c := shared(t)
	run, config := traffic.Start(t, c), on(t, c, nil, c.Servers[0]).Config()
	run.Add("watcher", config, traffic.WatchOnly)
	ctx, cancel := context.WithTimeout(t.Context(), 2*cluster.Patience)
	defer cancel()
	unknown := dynamic.NewForConfigOrDie(config).Resource(schema.GroupVersionResource{Group: "nope.example.com", Version: "v1", Resource: "things"})
	go wait.UntilWithContext(ctx, func(ctx context.Context) { _, _ = unknown.Get(ctx, "x", metav1.GetOptions{}) }, 100*time.Millisecond)
	run.Await()
	defer cluster.LoseEtcd.Inject(t, c.Servers[0])()
	cluster.Sleep(t, 500*time.Millisecond)
	run.Await()
	run.Finish().Allowing(traffic.UnhedgedWait).Keeps(t, "watcher")
}
