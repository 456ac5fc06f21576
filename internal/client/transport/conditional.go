package transport

import (
	"bytes"
	"io"
	"net/http"
	"net/url"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/wire"
)

// maxObject is the largest request that an apiserver takes.
const maxObject = 3 << 20

// mayBeConditional is the part of conditional that costs nothing.
func (c *call) mayBeConditional() bool {
	method := c.req.Method
	return (method == http.MethodPut || method == http.MethodPatch || method == http.MethodDelete) &&
		c.object != "" && (c.subresource == "" || c.subresource == "status") && c.req.GetBody != nil && c.only == nil
}

// conditional reports whether a write names the state that it changes, so that
// it cannot be applied twice. It may ask s what kind of resource this is.
func (c *call) conditional(s *pool.Server) bool {
	var object metav1.PartialObjectMetadata
	var options metav1.DeleteOptions
	var named bool
	switch c.req.Method {
	case http.MethodPut:
		// Without a UID, an update of a Lease or a Role that has been deleted creates it, whatever its version.
		named = c.decodeBody(&object) && number(object.ResourceVersion) != 0 && object.UID != ""
	case http.MethodPatch:
		// decodeBody does not take an apply, which also creates.
		named = c.decodeBody(&object) && number(object.ResourceVersion) != 0
	default:
		named = c.decodeBody(&options) && options.Preconditions != nil && options.Preconditions.UID != nil && *options.Preconditions.UID != ""
	}
	return named && (!c.custom() || c.keeper(s) == registry)
}

func (c *call) decodeBody(into wire.Object) bool {
	format := wire.For(c.req.Header.Get("Content-Type"))
	if format == nil {
		return false
	}
	body, err := c.req.GetBody()
	if err != nil {
		return false
	}
	defer body.Close()
	data, err := io.ReadAll(io.LimitReader(body, maxObject))
	return err == nil && format.Decode(data, into) == nil
}

// settleLease turns the Conflict of a second copy into success, if a read shows that the first was applied.
// Finding what was written is not enough for most objects: another client may have written the same from
// the same version, as when both add one to a count. But a Lease names its writer, and the microsecond.
func (c *call) settleLease(conflict outcome) outcome {
	var sent, found coordinationv1.Lease
	if c.resource != "coordination.k8s.io/leases" || c.req.Method != http.MethodPut || c.query.Has("dryRun") ||
		!c.decodeBody(&sent) || sent.Spec.HolderIdentity == nil || sent.Spec.RenewTime == nil {
		return conflict
	}
	resp, body, err := c.aside(c.req.Context(), conflict.attempt.server, c.path, url.Values{}, c.req.Header.Get("Accept"))
	if err != nil || formatOf(resp).Decode(body, &found) != nil {
		return conflict
	}
	found.TypeMeta, found.ResourceVersion, found.ManagedFields = sent.TypeMeta, sent.ResourceVersion, sent.ManagedFields
	if !equality.Semantic.DeepEqual(sent, found) {
		return conflict
	}
	conflict.resp.Body.Close()
	resp.Body = io.NopCloser(bytes.NewReader(body))
	return outcome{attempt: conflict.attempt, resp: resp, source: ownStorage, mayHaveApplied: true}
}
