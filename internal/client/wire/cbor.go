package wire

import (
	"bufio"
	"io"
	"math"
	"sync"

	"github.com/fxamacker/cbor/v2"
)

// cborFormat needs the whole document, since the apiserver writes the fields
// of a CBOR map in no fixed order.
type cborFormat struct{}

// cborMode accepts what Kubernetes writes: byte strings for text and for names.
var cborMode = sync.OnceValue(func() cbor.DecMode {
	mode, err := cbor.DecOptions{
		ByteStringToString:  cbor.ByteStringToStringAllowed,
		FieldNameByteString: cbor.FieldNameByteStringAllowed,
		FieldNameMatching:   cbor.FieldNameMatchingCaseSensitive,
		MaxNestedLevels:     10000,
		MaxArrayElements:    math.MaxInt32,
		MaxMapPairs:         math.MaxInt32,
	}.DecMode()
	if err != nil {
		panic(err)
	}
	return mode
})

type cborObject struct {
	Metadata struct {
		ResourceVersion string `cbor:"resourceVersion"`
	} `cbor:"metadata"`
	Code int `cbor:"code"`
}

func (cborFormat) Version(data []byte) string {
	var object cborObject
	// A custom resource may have a "code" of another type. The decoder reports
	// that, and still fills in the rest.
	_ = cborMode().Unmarshal(data, &object)
	return object.Metadata.ResourceVersion
}

func (cborFormat) Decode(data []byte, into Object) error { return cborMode().Unmarshal(data, into) }

func (cborFormat) Event(frame []byte) Event {
	var event struct {
		Type   string     `cbor:"type"`
		Object cborObject `cbor:"object"`
	}
	_ = cborMode().Unmarshal(frame, &event) // As in Version.
	e := Event{Type: event.Type, Version: event.Object.Metadata.ResourceVersion}
	if e.Type == "ERROR" {
		e.Code = event.Object.Code
	}
	return e
}

func (cborFormat) Frames(r *bufio.Reader) func() ([]byte, error) {
	limited := &io.LimitedReader{R: r}
	decoder := cborMode().NewDecoder(limited)
	return func() ([]byte, error) {
		limited.N = maxEvent
		var frame cbor.RawMessage
		err := decoder.Decode(&frame)
		if err != nil && limited.N == 0 {
			err = ErrEventTooLarge
		}
		return frame, err
	}
}

func (cborFormat) Message(frame []byte) (message []byte, text bool) { return frame, false }
