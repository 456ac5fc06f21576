package cluster

import "path/filepath"

// dependencies are what one apiserver relies on besides etcd. Each server has its own, so that one can break alone.
type dependencies struct {
	// position is the server's place among those of its cluster.
	position     int
	egress       *egress
	kms          *kmsPlugin
	clientCAFile string
	auditLog     string
}

// StartWithDependencies is Start for the faults of a server that half works. Each apiserver reaches webhooks,
// kubelets and aggregated APIs through a proxy of its own, and encrypts Secrets with local keys and PodTemplates with KMS v2.
// It also keeps an audit log, for Audit.
func StartWithDependencies(t T, servers int, flags ...string) *Cluster {
	return start(t, &Cluster{linked: true, keys: newKeyring(servers)}, servers, flags)
}

func (c *Cluster) startDependencies(t T, position int) (d *dependencies, flags []string) {
	d = &dependencies{position: position, egress: startEgress(t), kms: startKMSPlugin(t, c.keys.kms), clientCAFile: File(t, "client-ca.crt", c.CA.Cert)}
	d.auditLog = filepath.Join(Dir(t), "audit")
	return d, []string{
		"--egress-selector-config-file=" + File(t, "egress.yaml", d.egress.config()),
		"--encryption-provider-config=" + File(t, "encryption.yaml", c.keys.config(position, d.kms.socket)),
		"--client-ca-file=" + d.clientCAFile,
		"--audit-policy-file=" + File(t, "audit.yaml", []byte(auditPolicy)), "--audit-log-path=" + d.auditLog, "--audit-log-maxsize=10000",
	}
}

func (s *APIServer) needs(t T) *dependencies {
	t.Helper()
	Must(t, Expect(s.dependencies != nil, "this needs a cluster from StartWithDependencies"))
	return s.dependencies
}
