package webhook

import (
	"sync"
	"sync/atomic"
	"time"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/apilb/apilb/e2e/cluster"
)

// Delay is how long a create waits.
const Delay = 3 * time.Second

// Slow returns a namespace in which every server makes the create of a Secret wait.
func Slow(t cluster.T, c *cluster.Cluster) (namespace string) {
	t.Helper()
	return register(t, c, "slow", "secrets", registrationv1.Fail, func() bool {
		time.Sleep(Delay)
		return true
	})
}

func secret() *corev1.Secret {
	return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{GenerateName: "s-"}}
}

// Writers are clients that each create one Secret after another, a second apart.
type Writers struct {
	// Done counts the creates that have returned.
	Done atomic.Int64

	running  sync.WaitGroup
	stopped  atomic.Bool
	mu       sync.Mutex
	failures []error
}

// Write starts a writer for each client, spread over one round.
func Write(t cluster.T, namespace string, clients ...kubernetes.Interface) *Writers {
	w := &Writers{}
	t.Cleanup(func() { w.Stop() })
	for n, client := range clients {
		w.running.Go(func() {
			time.Sleep((Delay + time.Second) * time.Duration(n) / time.Duration(len(clients)))
			for ; !w.stopped.Load(); time.Sleep(time.Second) {
				_, err := client.CoreV1().Secrets(namespace).Create(t.Context(), secret(), metav1.CreateOptions{})
				w.Done.Add(1)
				if err != nil {
					w.mu.Lock()
					w.failures = append(w.failures, err)
					w.mu.Unlock()
				}
			}
		})
	}
	return w
}

// Stop waits for the creates in flight, and returns the errors of all that failed.
func (w *Writers) Stop() []error {
	w.stopped.Store(true)
	w.running.Wait()
	return w.failures
}
