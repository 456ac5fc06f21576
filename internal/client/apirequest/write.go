package apirequest

import (
	"net/http"
	"slices"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/client/wire"
)

// Body is a whole body. Its Format is nil if that is unknown.
type Body struct {
	Format wire.Format
	Data   []byte
}

// Decode reports whether the body could be read into the object.
func (b Body) Decode(into wire.Object) bool {
	return b.Format != nil && b.Format.Decode(b.Data, into) == nil
}

// NeedsBody reports whether a Registry does nothing with the request until it has read its body, if it has one.
func (r *Request) NeedsBody() bool {
	return slices.Contains([]string{http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete}, r.Method) &&
		(r.AnswersWithObject() || slices.Contains([]string{"binding", "eviction", "finalize", "token"}, r.Subresource))
}

// MayBeConditional is the part of Conditional that needs no body.
func (r *Request) MayBeConditional() bool {
	return (r.Method == http.MethodPut || r.Method == http.MethodPatch || r.Method == http.MethodDelete) &&
		r.Object != "" && (r.Subresource == "" || r.Subresource == "status")
}

// Conditional reports whether a write names the state that it changes, so that a Registry cannot apply it twice.
func (r *Request) Conditional(body Body) bool {
	var object metav1.PartialObjectMetadata
	var options metav1.DeleteOptions
	switch {
	case !r.MayBeConditional():
		return false
	case r.Method == http.MethodPut:
		// Without a UID, an update of a Lease or a Role that has been deleted creates it, whatever its version.
		return body.Decode(&object) && Revision(object.ResourceVersion) != 0 && object.UID != ""
	case r.Method == http.MethodPatch:
		// An apply, which also creates, has no Format.
		return body.Decode(&object) && Revision(object.ResourceVersion) != 0
	default:
		return body.Decode(&options) && options.Preconditions != nil && options.Preconditions.UID != nil && *options.Preconditions.UID != ""
	}
}

// WrittenVersion returns the version that a write made, from its successful answer, or "" if that does not say.
func (r *Request) WrittenVersion(answer Body) string {
	var object metav1.PartialObjectMetadata
	// A write that removes the last finalizer deletes the object, and answers with the version before.
	if r.Method == http.MethodDelete || !answer.Decode(&object) || object.DeletionTimestamp != nil {
		return ""
	}
	return object.ResourceVersion
}

// Renewal is an update of a Lease that names its writer and the microsecond, so that finding it stored shows that it was applied.
// That is not so for most objects: another client may have written the same from the same version, as when both add one to a count.
type Renewal struct{ sent wire.Lease }

// Renewal returns nil if the write is none.
func (r *Request) Renewal(body Body) *Renewal {
	var lease wire.Lease
	if r.Resource != "coordination.k8s.io/leases" || r.Method != http.MethodPut || r.Query.Has("dryRun") ||
		!body.Decode(&lease) || lease.Spec.HolderIdentity == "" || lease.Spec.RenewTime.IsZero() {
		return nil
	}
	return &Renewal{lease}
}

// Is reports whether the stored Lease is the one that was sent.
func (r *Renewal) Is(stored Body) bool {
	var found wire.Lease
	if !stored.Decode(&found) {
		return false
	}
	found.Metadata.ResourceVersion, found.Metadata.ManagedFields = r.sent.Metadata.ResourceVersion, r.sent.Metadata.ManagedFields
	return equality.Semantic.DeepEqual(r.sent, found)
}

// Backend is what a server hands the requests for a resource to.
type Backend uint8

const (
	// Unknown is an aggregated API that may do anything.
	Unknown Backend = iota
	// Registry is the apiserver library's, which keeps custom resources too. It checks
	// versions and UIDs, names the object in a 404, and gives discovery a storage version.
	Registry
	// Missing means that the server lacks the resource.
	Missing
)

// BackendOf finds a resource, without its group, in a server's discovery.
func BackendOf(discovery metav1.APIResourceList, name string) Backend {
	for _, r := range discovery.APIResources {
		if r.Name == name && r.StorageVersionHash != "" {
			return Registry
		} else if r.Name == name {
			return Unknown
		}
	}
	return Missing
}
