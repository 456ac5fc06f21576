package cluster

import (
	"sync"
	"time"
)

// partial makes a fault that leaves the server running. Heal does not know of it, so it ends with the test.
func partial(name string, inject func(t T, s *APIServer) func()) Fault {
	return fault(name, func(t T, s *APIServer) func() {
		undo := sync.OnceFunc(inject(t, s))
		t.Cleanup(undo)
		return undo
	})
}

// The faults of a server that half works. Each starts and ends with no restart, and with all but
// FailKMSStatus the server still passes /readyz. All but ExpireCertificate need StartWithDependencies.
var (
	// LoseWebhooks cuts the server off from admission webhooks at WebhookIP, as when its node's pod network is broken.
	LoseWebhooks = partial("lose-webhooks", func(t T, s *APIServer) func() { return s.needs(t).egress.block(WebhookIP()) })
	// LoseKubelets cuts it off from every Kubelet, as when no Konnectivity agent has connected to its machine.
	LoseKubelets = partial("lose-kubelets", func(t T, s *APIServer) func() { return s.needs(t).egress.block(kubeletIP) })
	// LoseAggregatedAPIs cuts it off from every AggregatedAPI, as when it has no route to metrics-server's pod.
	LoseAggregatedAPIs = partial("lose-aggregated-apis", func(t T, s *APIServer) func() { return s.needs(t).egress.block(aggregatedIP()) })
	// LackKey encrypts each Secret of EncryptedSecret with a key that the server lacks, as when a rotation missed it.
	// Its cache of Secrets fails too, and takes up to a minute to start again.
	LackKey = partial("lack-key", func(t T, s *APIServer) func() { return s.cluster.rotateKeyWithout(t, s.needs(t).position) })
	// RejectClientCertificates makes it trust another CA for clients, as when a rotation of the CA missed it. Tokens still work.
	RejectClientCertificates = partial("reject-client-certificates", func(t T, s *APIServer) func() { return s.distrustClients(t) })
	// ExpireCertificate makes its serving certificate run out, as kubeadm's does after a year. Open connections go on working.
	ExpireCertificate = partial("expire-certificate", func(t T, s *APIServer) func() {
		return s.ServeCertificateUntil(t, time.Now().Add(-time.Second))
	})
	// FailKMSStatus fails the status call of its KMS v2 plugin, as in an outage of the key service. It goes on
	// serving from cached keys. Its /readyz remembers a pass for 20 s, and then fails the check kms-providers.
	FailKMSStatus = partial("fail-kms-status", func(t T, s *APIServer) func() { return s.needs(t).kms.failStatus() })
)

// StallResource holds a server's connection to etcd for one resource, such as "configmaps", as when a firewall has
// forgotten that flow. The resource's watches stay open and silent, and /readyz passes. It works on any linked cluster.
func StallResource(resource string) Fault {
	return partial("stall-"+resource, func(_ T, s *APIServer) func() { return s.EtcdLink.CutResource(resource) })
}
