package apirequest

import (
	"net/http"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Target is what a write changes, in any API version and through any subresource. Name is empty for all of a collection.
type Target struct{ Resource, Namespace, Name string }

// Change is what matters of a write to the order of writes. The zero value changes no object that a later write could name.
type Change struct {
	Target
	// removes is true if the write may delete its target.
	removes bool
	// Late is what the write could do if it were applied after a later one.
	Late Harm
}

// Harm is what a late write could undo.
type Harm uint8

const (
	// Harmless writes are conditional, and fail once the object has changed.
	Harmless Harm = iota
	// Revives is for a write that fails once the object has changed, unless that has been deleted. It would then create it.
	Revives
	// Overwrites is for any other.
	Overwrites
)

// Change describes a write, which has that body.
func (r *Request) Change(body Body) Change {
	if r.Resource == "" || r.Method == http.MethodGet || r.Connects() || r.Subresource == "token" || r.dryRun(body) {
		return Change{}
	}
	_, name, _ := strings.Cut(r.Object, "/")
	c := Change{Target{r.Resource, r.Namespace, name}, r.Method == http.MethodDelete || r.Subresource == "eviction", Overwrites}
	var object metav1.PartialObjectMetadata
	switch {
	case r.Method == http.MethodPost && name == "":
		if !body.Decode(&object) || object.Name == "" {
			return Change{}
		}
		c.Name, c.Late = object.Name, Revives
	case r.Method == http.MethodDelete:
		// A UID alone is no bar, since later writes leave that as it is.
		var options metav1.DeleteOptions
		if body.Decode(&options) && options.Preconditions != nil && options.Preconditions.ResourceVersion != nil {
			c.Late = Harmless
		}
	case r.Conditional(body):
		c.Late = Harmless
	case r.Method == http.MethodPut && body.Decode(&object) && Revision(object.ResourceVersion) != 0:
		c.Late = Revives
	}
	return c
}

// dryRun goes by a delete's body if it has one, since the apiserver then ignores the query.
func (r *Request) dryRun(body Body) bool {
	var options metav1.DeleteOptions
	if r.Method == http.MethodDelete && len(body.Data) > 0 {
		return body.Decode(&options) && len(options.DryRun) > 0
	}
	return r.Query.Has("dryRun")
}

// CouldUndo reports whether applying this change after a later one could leave the object as it was before that.
func (c Change) CouldUndo(later Change) bool {
	overlap := c.Resource == later.Resource && c.Namespace == later.Namespace && (c.Name == later.Name || c.Name == "" || later.Name == "")
	return overlap && (c.Late == Overwrites || c.Late == Revives && later.removes)
}
