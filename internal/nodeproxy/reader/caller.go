package reader

import (
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"
)

// caller is what a request brought. Requests share connections, and all else, only if they brought the same.
type caller struct {
	// certificate is the proxy's copy of the one that the caller has proved, or nil if it showed none.
	certificate *tls.Certificate
	// token is a hash of its bearer token. It is zero if it has none, or has a certificate, which the apiserver looks at first.
	token [sha256.Size]byte
	// major and minor are the oldest apiserver that it may reach, or zero for any.
	major, minor uint
	// toleratesOlder makes that a preference.
	toleratesOlder bool
}

func (c caller) hasToken() bool  { return c.token != [sha256.Size]byte{} }
func (c caller) anonymous() bool { return c.certificate == nil && !c.hasToken() }

func (c caller) minVersion() *version.Version {
	if c.major == 0 {
		return nil
	}
	return version.MajorMinor(c.major, c.minor)
}

// certificateOf returns the proxy's copy of the certificate that the caller has proved, or nil if it showed none.
func (r *Reader) certificateOf(req *http.Request) (*tls.Certificate, error) {
	if req.TLS == nil {
		// net/http hides the connection's state from an HTTP/2 request whose scheme is http.
		return nil, errors.New("apilb proxy: the request's scheme must be https")
	}
	proved := req.TLS.PeerCertificates
	if len(proved) == 0 {
		return nil, nil
	}
	if held := r.config.Identities.Match(proved); held != nil {
		return held, nil
	}
	return nil, fmt.Errorf("apilb proxy was not given the client certificate of %.200q: start it with --identity and this caller's kubeconfig, "+
		"or have it pass the caller through, with a kubeconfig from apilb kubeconfig --sidecar and no --sidecar-ca", proved[0].Subject)
}

// bearerToken reads the header as an apiserver does, which takes any other Authorization for none.
func bearerToken(header http.Header) string {
	scheme, rest, _ := strings.Cut(strings.TrimSpace(header.Get("Authorization")), " ")
	if !strings.EqualFold(scheme, "bearer") {
		return ""
	}
	token, _, _ := strings.Cut(rest, " ")
	return token
}

// callerOf describes a request that came with that certificate.
func (r *Reader) callerOf(req *http.Request, certificate *tls.Certificate) (caller, error) {
	c := caller{certificate: certificate}
	if token := bearerToken(req.Header); token != "" && certificate == nil {
		c.token = sha256.Sum256([]byte(token))
	}
	if c.anonymous() {
		// They all share one session, so that nobody can make more without credentials.
		return c, nil
	}
	// client-go's is "kube-scheduler/v1.34.3 (linux/amd64) kubernetes/df11db1/leader-election".
	program, rest, _ := strings.Cut(req.UserAgent(), "/")
	// A controller that is refused loses its lease to a copy on another node. A kubelet has no copy, and its pods would be evicted.
	c.toleratesOlder = program == "kubelet"
	if !c.toleratesOlder && !slices.Contains(r.config.NeverOlderFor, program) {
		return c, nil
	}
	own, _, _ := strings.Cut(rest, " ")
	if v, err := version.ParseGeneric(own); err == nil && v.Major() != 0 {
		c.major, c.minor = v.Major(), v.Minor()
	} else if !c.toleratesOlder {
		return c, fmt.Errorf("apilb proxy cannot keep %s from older apiservers, since its User-Agent gives the version %.40q: "+
			"build it with its version, or leave it out of --never-older-for", program, own)
	}
	return c, nil
}
