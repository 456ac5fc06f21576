package wire

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"

	"google.golang.org/protobuf/encoding/protowire"
)

// protobufFormat reads the "k8s\x00" envelope, a runtime.Unknown whose field 2
// is the object. Every object has its metadata in field 1.
type protobufFormat struct{}

func (protobufFormat) Version(data []byte) string {
	envelope, found := bytes.CutPrefix(data, []byte("k8s\x00"))
	if !found {
		return ""
	}
	kind, _ := protoField(field(envelope, 1), 2)
	number := protowire.Number(6) // ObjectMeta.resourceVersion
	if bytes.HasSuffix(kind, []byte("List")) || string(kind) == "Status" {
		number = 2 // ListMeta.resourceVersion
	}
	if version, whole := protoField(field(field(envelope, 2), 1), number); whole {
		return string(version)
	}
	return ""
}

func (protobufFormat) Decode(data []byte, into Object) error {
	envelope, found := bytes.CutPrefix(data, []byte("k8s\x00"))
	object, whole := protoField(envelope, 2)
	if !found || !whole {
		return io.ErrUnexpectedEOF
	}
	return into.Unmarshal(object)
}

func (f protobufFormat) Event(frame []byte) Event {
	if len(frame) < 4 {
		return Event{}
	}
	object := field(field(frame[4:], 2), 1) // WatchEvent.object, RawExtension.raw
	e := Event{Type: string(field(frame[4:], 1)), Version: f.Version(object)}
	if e.Type == "ERROR" && len(object) >= 4 {
		code, _ := protowire.ConsumeVarint(field(field(object[4:], 2), 6)) // Status.code
		e.Code = int(min(code, 999))
	}
	return e
}

// Frames reads events that each follow their length, in four big-endian bytes.
func (protobufFormat) Frames(r *bufio.Reader) func() ([]byte, error) {
	return func() ([]byte, error) {
		header, err := r.Peek(4)
		if errors.Is(err, io.EOF) && len(header) > 0 {
			return nil, io.ErrUnexpectedEOF
		} else if err != nil {
			return nil, err
		}
		size := binary.BigEndian.Uint32(header)
		if size > maxEvent {
			return nil, ErrEventTooLarge
		}
		frame := make([]byte, 4+size)
		if _, err := io.ReadFull(r, frame); err != nil {
			return nil, err
		}
		return frame, nil
	}
}

func field(message []byte, want protowire.Number) []byte {
	value, _ := protoField(message, want)
	return value
}

// protoField returns as much of a field's value as the message holds, and
// whether that is all of it.
func protoField(message []byte, want protowire.Number) (value []byte, whole bool) {
	for {
		number, kind, n := protowire.ConsumeTag(message)
		if n < 0 {
			return nil, false
		}
		message = message[n:]
		if number == want && kind != protowire.BytesType {
			return message, false
		}
		if number == want {
			size, n := protowire.ConsumeVarint(message)
			if n < 0 {
				return nil, false
			}
			value = message[n:]
			if size > uint64(len(value)) {
				return value, false
			}
			return value[:size], true
		}
		n = protowire.ConsumeFieldValue(number, kind, message)
		if n < 0 {
			return nil, false
		}
		message = message[n:]
	}
}

func (protobufFormat) Message(frame []byte) (message []byte, text bool) { return frame[4:], false }
