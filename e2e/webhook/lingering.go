package webhook

import (
	"time"

	registrationv1 "k8s.io/api/admissionregistration/v1"

	"github.com/apilb/apilb/e2e/cluster"
)

// Lingering returns a namespace in which the create of a ConfigMap takes half a second. A client
// that sends one after another then nearly always has one whose outcome a fault would leave unknown.
func Lingering(t cluster.T, c *cluster.Cluster) (namespace string) {
	t.Helper()
	return register(t, c, "linger", "configmaps", registrationv1.Fail, func() bool {
		time.Sleep(500 * time.Millisecond)
		return true
	})
}
