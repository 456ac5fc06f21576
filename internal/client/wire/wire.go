// Package wire finds resource versions and watch events in apiserver responses
// without decoding the objects, in JSON, protobuf and CBOR. It decodes the few that must be.
package wire

import (
	"bufio"
	"errors"
	"strings"
)

// maxEvent bounds one watch event. client-go's own decoder stops at 16 MiB.
const maxEvent = 32 << 20

// ErrEventTooLarge means that the stream cannot be a watch that client-go reads.
var ErrEventTooLarge = errors.New("watch event is larger than 32 MiB")

// Event is what balancing needs to know of a watch event.
type Event struct {
	// Type is ADDED, MODIFIED, DELETED, BOOKMARK or ERROR, or empty if unreadable.
	Type string
	// Version is the object's resource version, or empty.
	Version string
	// Code is the HTTP status in an ERROR event.
	Code int
}

// Format is one of the apiserver's encodings.
type Format interface {
	// Version returns metadata.resourceVersion from an object or list, or ""
	// if it is not there. The data may be only the start of the response.
	Version(data []byte) string
	// Frames returns a function that reads one whole event at each call. That
	// returns io.EOF between events and io.ErrUnexpectedEOF inside one.
	Frames(r *bufio.Reader) func() ([]byte, error)
	// Message returns a frame as an apiserver sends it over WebSocket, and whether that is as text.
	Message(frame []byte) (message []byte, text bool)
	// Event describes a frame.
	Event(frame []byte) Event
	// Decode reads a whole object. Fields that the type lacks are ignored.
	Decode(data []byte, into Object) error
}

// Object is a built-in API type. All of them can read their own protobuf.
type Object interface{ Unmarshal(protobuf []byte) error }

// For returns the format of a Content-Type, or nil if it is none of the three.
// Of the patches, it knows those that look like the object and cannot create one.
func For(contentType string) Format {
	mediaType, _, _ := strings.Cut(contentType, ";")
	switch strings.TrimSpace(mediaType) {
	case "application/json", "application/merge-patch+json", "application/strategic-merge-patch+json":
		return jsonFormat{}
	case "application/vnd.kubernetes.protobuf":
		return protobufFormat{}
	case "application/cbor", "application/cbor-seq", "application/strategic-merge-patch+cbor":
		return cborFormat{}
	}
	return nil
}
