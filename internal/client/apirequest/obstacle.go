package apirequest

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Obstacle is what stopped a server before a request could have any effect. Another server may not have it.
type Obstacle uint8

const (
	// NoObstacle is for every other server error, after which a write may have been applied.
	NoObstacle Obstacle = iota
	// Webhook is a call of an admission webhook that failed. A denial is no obstacle, but an answer.
	Webhook
	// Decryption is a stored object for which the server has no key.
	Decryption
	// Dial is a kubelet or an aggregated API to which the server got no connection.
	Dial
)

// The apiserver gives these errors no reason of their own, so only the message tells. Each
// pattern starts where the message does, since later parts may quote a webhook or the caller.
var obstacles = map[Obstacle]*regexp.Regexp{
	Webhook: regexp.MustCompile(`^Internal error occurred: failed calling webhook "`),
	// From 1.37 the cause is wrapped: in one way for a write, and in two more for a get and a list.
	Decryption: regexp.MustCompile(`^(Internal error occurred|failed to read one or more \S+ from the storage): ` +
		`(StorageError: corrupt object, Code: \d+, Key: \S+, ResourceVersion: \d+, AdditionalErrorMsg: )?` +
		`(data from the storage is not transformable revision=\d+: )?no matching (prefix|key was) found`),
	// The last two of these starts are also given to a connection that broke later.
	Dial: regexp.MustCompile(`^(Internal error occurred: )?(error dialing backend: |(error trying to reach service|error sending request: Post "[^"]*"): ` +
		`(dial (tcp|unix) |proxyconnect |dialing proxy |proxy error from |reading HTTP response from CONNECT |No agent available|tls: failed to verify ))`),
}

// ObstacleIn reads the message of a server error.
func (r *Request) ObstacleIn(message string) Obstacle {
	// A pod may say anything, and the delete of a collection may have got halfway.
	if r.Proxied() || r.Method == http.MethodDelete && r.Object == "" {
		return NoObstacle
	}
	for obstacle, pattern := range obstacles {
		if pattern.MatchString(message) {
			return obstacle
		}
	}
	return NoObstacle
}

// Message returns an error's text. The aggregator sends its own with no Status around it.
func (b Body) Message() string {
	var status metav1.Status
	if b.Decode(&status) {
		return status.Message
	}
	return string(b.Data)
}

// Describe names the kind of request as RBAC would, such as "create configmaps" or "get pods/log". It names no object.
func (r *Request) Describe() string {
	group, name, _ := strings.Cut(r.Resource, "/")
	name = strings.TrimSuffix(strings.TrimSuffix(name+"."+group, ".")+"/"+r.Subresource, "/")
	verb := strings.ToLower(r.Method)
	switch {
	case r.Resource == "":
		name = r.Path
	case r.Class == Watch:
		verb = "watch"
	case r.Class == List:
		verb = "list"
	case r.Method == http.MethodPost:
		verb = "create"
	case r.Method == http.MethodPut:
		verb = "update"
	}
	return fmt.Sprintf("%.200s", verb+" "+name)
}
