// Package apirequest reads requests and answers as an apiserver means them: what
// may be done with a request, and what an answer says of the server that gave it.
// It keeps no state.
package apirequest

import (
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// Class says what may be done with a request.
type Class uint8

const (
	// Write may have an effect, and is applied at most once.
	Write Class = iota
	// Get reads one object, or a small document such as discovery or the answer to a review.
	Get
	// List reads a collection, which may be huge.
	List
	// Watch is a stream of events.
	Watch
	// Stream is safe to open again but not to resume, such as a log.
	Stream
)

// Request is what the method, path and query say of a request.
type Request struct {
	Class        Class
	Method, Path string
	// Resource is "group/resource", or empty if the path names none.
	Resource string
	// Version is the API version.
	Version   string
	Namespace string
	// Object is "namespace/name" if the request is for one object.
	Object      string
	Subresource string
	// Query is shared by the attempts, and must not be changed.
	Query url.Values
}

// Classify reads the path, which has no prefix of a gateway's, as the apiserver's RequestInfoFactory does:
// /api/VERSION or /apis/GROUP/VERSION, then [watch/][namespaces/NS/]RESOURCE[/NAME[/SUBRESOURCE]].
func Classify(req *http.Request, path string) Request {
	r := Request{Method: req.Method, Path: path, Query: req.URL.Query()}
	if r.Method == "" {
		r.Method = http.MethodGet
	}
	all := strings.Split(strings.Trim(path, "/"), "/")
	var parts []string
	var group string
	switch {
	case all[0] == "api" && len(all) > 2:
		r.Version, parts = all[1], all[2:]
	case all[0] == "apis" && len(all) > 3:
		group, r.Version, parts = all[1], all[2], all[3:]
	}
	var verb string
	if len(parts) > 1 && (parts[0] == "watch" || parts[0] == "proxy") {
		verb, parts = parts[0], parts[1:]
	}
	if len(parts) > 2 && parts[0] == "namespaces" && parts[2] != "status" && parts[2] != "finalize" {
		r.Namespace, parts = parts[1], parts[2:]
	}
	if len(parts) > 0 {
		r.Resource = group + "/" + parts[0]
	}
	if len(parts) > 1 {
		r.Object = r.Namespace + "/" + parts[1]
	}
	if len(parts) > 2 {
		r.Subresource = parts[2]
	}
	if verb == "proxy" {
		r.Subresource = verb
	}

	safe := (r.Method == http.MethodGet || r.Method == http.MethodHead) &&
		(req.Body == nil || req.Body == http.NoBody) && req.Header.Get("Upgrade") == ""
	switch {
	case r.Method == http.MethodPost && req.GetBody != nil && r.review():
		r.Class = Get
	case !safe || r.Proxied():
		r.Class = Write
	case r.Resource == "":
		r.Class = classifyNonResource(all[0])
	case verb == "watch" || r.Object == "" && IsTrue(r.Query, "watch"):
		r.Class = Watch
	case r.Object == "":
		r.Class = List
	case r.AnswersWithObject():
		r.Class = Get
	case r.Subresource == "log":
		r.Class = Stream
	default:
		// exec, attach and portforward, and whatever an aggregated apiserver has made up: a GET of these may do anything.
		r.Class = Write
	}
	return r
}

func classifyNonResource(first string) Class {
	switch first {
	case "api", "apis", "version":
		return Get
	case "openapi":
		return List
	default:
		// Such as /readyz, /metrics and /debug/pprof, whose answers are about one server.
		return Stream
	}
}

// review reports whether the resource is a question about a token or a right, which stores nothing.
func (r *Request) review() bool {
	group, name, _ := strings.Cut(r.Resource, "/")
	return (group == "authentication.k8s.io" || group == "authorization.k8s.io") && strings.HasSuffix(name, "reviews")
}

// AnswersWithObject reports whether the answer to a write is an object, and never a stream.
func (r *Request) AnswersWithObject() bool {
	return r.Resource != "" && slices.Contains([]string{"", "status", "scale", "approval", "ephemeralcontainers", "resize"}, r.Subresource)
}

// Cached reports whether the caller accepts data of any age.
func (r *Request) Cached() bool {
	return r.Resource != "" && r.Query.Get("resourceVersion") == "0" && !r.Query.Has("continue")
}

// VersionedResource names the resource in its API version, each of which a server stores and caches apart.
func (r *Request) VersionedResource() string { return r.Resource + "/" + r.Version }

// Proxied reports whether the answer comes from a pod, a service or a node.
func (r *Request) Proxied() bool { return r.Subresource == "proxy" }

// Connects reports whether the apiserver passes the request on to something that may act on it and then turn it down.
func (r *Request) Connects() bool {
	return slices.Contains([]string{"proxy", "exec", "attach", "portforward"}, r.Subresource)
}

// Discovery reports whether the request asks which resources there are.
func (r *Request) Discovery() bool { return r.Resource == "" && r.Class == Get && r.Path != "/version" }

// Listable reports whether the path is a collection's.
func (r *Request) Listable() bool {
	return r.Resource != "" && r.Object == "" && !strings.Contains(r.Path, "/"+r.Version+"/watch/")
}

// LongLived reports whether the response may stay open for hours.
func (r *Request) LongLived() bool { return r.Class == Watch || r.Class == Stream }

// builtIn lists the groups with a dot in their name that kube-apiserver serves itself. One that is missing only costs a few requests.
var builtIn = []string{
	"admissionregistration", "apiextensions", "apiregistration", "authentication", "authorization", "certificates", "coordination", "discovery",
	"events", "flowcontrol.apiserver", "internal.apiserver", "lifecycle", "networking", "node", "rbac.authorization", "resource", "scheduling", "storage", "storagemigration",
}

// Custom reports whether the resource is a custom one, or an aggregated API's.
func (r *Request) Custom() bool {
	group, _, _ := strings.Cut(r.Resource, "/")
	name, ours := strings.CutSuffix(group, ".k8s.io")
	return strings.Contains(group, ".") && (!ours || !slices.Contains(builtIn, name))
}

// NeedsEtcd reports whether the request, if sent with that query, cannot succeed without the server's storage.
func (r *Request) NeedsEtcd(query url.Values) bool {
	if r.Proxied() || strings.HasSuffix(r.Resource, "reviews") {
		// These are answered without storing anything.
		return false
	}
	return r.Resource != "" && (r.Class == Write || r.Class != Watch && query.Get("resourceVersion") == "")
}

// CacheIgnoresLimit reports whether a list at version 0 comes whole. It does unless the resource has no watch cache.
func (r *Request) CacheIgnoresLimit() bool {
	return r.Resource != "/events" && r.Resource != "events.k8s.io/events"
}

// IsTrue reads a boolean parameter as the apiserver does.
func IsTrue(query url.Values, name string) bool {
	value := query.Get(name)
	return query.Has(name) && value != "0" && !strings.EqualFold(value, "false")
}

// Revision returns a resource version as a number, or zero if it is none. An aggregated API's may not be.
func Revision(version string) uint64 {
	n, err := strconv.ParseUint(version, 10, 64)
	if err != nil {
		return 0
	}
	return n
}
