package transport

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// class says what may be done with a request.
type class uint8

const (
	// classOnce may have an effect, and is sent at most once.
	classOnce class = iota
	// classGet reads one object, or a small document such as discovery.
	classGet
	// classList reads a collection, which may be huge.
	classList
	// classWatch is a stream of events.
	classWatch
	// classStream is safe to open again but not to resume, such as a log.
	classStream
)

// request is what the path and query say of a request.
type request struct {
	class class
	// resource is "group/resource", or empty if the path names none.
	resource string
	// version is the API version.
	version string
	// object is "namespace/name" if the request is for one object.
	object      string
	subresource string
	// query is shared by the attempts, and must not be changed.
	query url.Values
}

// cached reports whether the caller accepts data of any age.
func (r *request) cached() bool {
	return r.resource != "" && r.query.Get("resourceVersion") == "0" && !r.query.Has("continue")
}

// versioned names the resource in its API version, each of which a server stores and caches apart.
func (r *request) versioned() string { return r.resource + "/" + r.version }

// proxied reports whether the answer comes from a pod, a service or a node.
func (r *request) proxied() bool { return r.subresource == "proxy" }

// discovery reports whether the request asks which resources there are.
func (c *call) discovery() bool {
	return c.resource == "" && c.class == classGet && c.path != "/version"
}

// listable reports whether the path is a collection's.
func (c *call) listable() bool {
	return c.resource != "" && c.object == "" && !strings.Contains(c.path, "/"+c.version+"/watch/")
}

// builtIn lists the groups with a dot in their name that kube-apiserver serves itself. One that is missing only costs a few requests.
var builtIn = []string{
	"admissionregistration", "apiextensions", "apiregistration", "authentication", "authorization", "certificates", "coordination", "discovery",
	"events", "flowcontrol.apiserver", "internal.apiserver", "networking", "node", "rbac.authorization", "resource", "scheduling", "storage", "storagemigration",
}

// custom reports whether the resource is a custom one, or an aggregated API's.
func (r *request) custom() bool {
	group, _, _ := strings.Cut(r.resource, "/")
	name, ours := strings.CutSuffix(group, ".k8s.io")
	return strings.Contains(group, ".") && (!ours || !slices.Contains(builtIn, name))
}

// stored reports whether an answer from the server's own storage shows that its etcd works.
func (r *request) stored(query url.Values) bool {
	if r.proxied() || strings.HasSuffix(r.resource, "reviews") {
		// These are answered without storing anything.
		return false
	}
	return r.resource != "" && (r.class == classOnce || r.class != classWatch && query.Get("resourceVersion") == "")
}

// classify reads the path as the apiserver's RequestInfoFactory does:
// /api/VERSION or /apis/GROUP/VERSION, then [watch/][namespaces/NS/]RESOURCE[/NAME[/SUBRESOURCE]].
func classify(req *http.Request, path string, upgrader bool) request {
	r := request{query: req.URL.Query()}
	all := strings.Split(strings.Trim(path, "/"), "/")
	var parts []string
	var group string
	switch {
	case all[0] == "api" && len(all) > 2:
		r.version, parts = all[1], all[2:]
	case all[0] == "apis" && len(all) > 3:
		group, r.version, parts = all[1], all[2], all[3:]
	}
	var verb, namespace string
	if len(parts) > 1 && (parts[0] == "watch" || parts[0] == "proxy") {
		verb, parts = parts[0], parts[1:]
	}
	if len(parts) > 2 && parts[0] == "namespaces" && parts[2] != "status" && parts[2] != "finalize" {
		namespace, parts = parts[1], parts[2:]
	}
	if len(parts) > 0 {
		r.resource = group + "/" + parts[0]
	}
	if len(parts) > 1 {
		r.object = namespace + "/" + parts[1]
	}
	if len(parts) > 2 {
		r.subresource = parts[2]
	}
	if verb == "proxy" {
		r.subresource = verb
	}

	safe := (req.Method == http.MethodGet || req.Method == http.MethodHead || req.Method == "") &&
		(req.Body == nil || req.Body == http.NoBody) &&
		!upgrader && req.Header.Get("Upgrade") == "" && verb != "proxy"
	switch {
	case !safe:
		r.class = classOnce
	case r.resource == "":
		r.class = classifyNonResource(path)
	case verb == "watch" || r.object == "" && isTrue(r.query, "watch"):
		r.class = classWatch
	case r.object == "":
		r.class = classList
	default:
		r.class = classifySubresource(r.subresource)
	}
	return r
}

func classifySubresource(name string) class {
	switch name {
	case "", "status", "scale", "approval", "ephemeralcontainers", "resize":
		return classGet
	case "log":
		return classStream
	default:
		// proxy, exec, attach and portforward, and whatever an aggregated
		// apiserver has made up: a GET of these may do anything.
		return classOnce
	}
}

func classifyNonResource(path string) class {
	first, _, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	switch first {
	case "api", "apis", "version":
		return classGet
	case "openapi":
		return classList
	default:
		// Such as /readyz, /metrics and /debug/pprof, whose answers are about one server.
		return classStream
	}
}

// isTrue reads a boolean parameter as the apiserver does.
func isTrue(query url.Values, name string) bool {
	value := query.Get(name)
	return query.Has(name) && value != "0" && !strings.EqualFold(value, "false")
}
