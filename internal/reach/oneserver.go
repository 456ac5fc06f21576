package reach

import (
	"net/http"
	"strings"
)

// aboutOneServer reports whether a request asks how the server that gets it is doing, so that no other may answer.
// The path has no prefix of a gateway's.
func aboutOneServer(path, userAgent string) bool {
	first, _, _ := strings.Cut(strings.TrimLeft(path, "/"), "/")
	program, _, _ := strings.Cut(userAgent, "/")
	switch first {
	case "readyz", "livez", "metrics", "debug", "flagz", "statusz", "configz", "logs":
		return true
	case "healthz":
		// The controller manager will not start until this passes, whichever server it then uses.
		return program != "kube-controller-manager"
	case "version":
		// Helm and most operators ask this first, to see that the cluster is there. kubectl asks only when its user does.
		return strings.HasPrefix(program, "kubectl") || program == "oc"
	default:
		return false
	}
}

// isForOwnServer reports whether the request must go to the kubeconfig's own server.
func (c *Cluster) isForOwnServer(req *http.Request) bool {
	path, ours := strings.CutPrefix(req.URL.Path, c.origin.Prefix)
	// A pod's in-cluster config names a Service, and no server.
	named := c.config.Cluster.Cluster != nil || c.config.Cluster.Overridden
	return c.config.Relayed && named && ours && req.URL.Host == c.origin.Host && aboutOneServer(path, req.UserAgent())
}
