package wire

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"strconv"

	"k8s.io/apimachinery/pkg/util/json"
)

// jsonFormat walks only as far as the field it wants, which in built-in types
// is a few dozen bytes in. encoding/json would validate the whole document.
type jsonFormat struct{}

func (jsonFormat) Version(data []byte) string {
	return jsonString(jsonField(jsonField(data, "metadata"), "resourceVersion"))
}

func (jsonFormat) Decode(data []byte, into Object) error { return json.Unmarshal(data, into) }

func (f jsonFormat) Event(frame []byte) Event {
	object := jsonField(frame, "object")
	e := Event{Type: jsonString(jsonField(frame, "type")), Version: f.Version(object)}
	if e.Type == "ERROR" {
		code := jsonField(object, "code")
		e.Code, _ = strconv.Atoi(string(bytes.TrimSpace(code[:max(jsonEnd(code), 0)])))
	}
	return e
}

// Frames reads lines until they hold a whole value. The apiserver ends each
// event with a newline, and puts none inside unless it indents.
func (jsonFormat) Frames(r *bufio.Reader) func() ([]byte, error) {
	return func() ([]byte, error) {
		var frame []byte
		var nesting jsonNesting
		for {
			part, err := r.ReadSlice('\n')
			frame = append(frame, part...)
			nesting.scan(part)
			switch {
			case len(frame) > maxEvent:
				return nil, ErrEventTooLarge
			case errors.Is(err, bufio.ErrBufferFull):
			case nesting.depth <= 0 && len(bytes.TrimSpace(frame)) > 0:
				return frame, nil
			case errors.Is(err, io.EOF) && nesting.depth > 0:
				return nil, io.ErrUnexpectedEOF
			case err != nil:
				return nil, err
			}
		}
	}
}

type jsonNesting struct {
	depth            int
	inString, escape bool
}

func (n *jsonNesting) scan(data []byte) {
	for _, c := range data {
		n.step(c)
	}
}

func (n *jsonNesting) step(c byte) {
	switch {
	case n.escape:
		n.escape = false
	case n.inString:
		n.escape, n.inString = c == '\\', c != '"'
	case c == '"':
		n.inString = true
	case c == '{' || c == '[':
		n.depth++
	case c == '}' || c == ']':
		n.depth--
	}
}

// jsonEnd returns the index of the separator after the first value, or -1.
func jsonEnd(data []byte) int {
	var n jsonNesting
	for i, c := range data {
		if n.depth == 0 && !n.inString && (c == ',' || c == ':' || c == '}') {
			return i
		}
		n.step(c)
	}
	return -1
}

// jsonField returns the data from the start of an object's field, or nil.
func jsonField(data []byte, name string) []byte {
	data = bytes.TrimLeft(data, " \t\r\n")
	for opener := byte('{'); len(data) > 0 && data[0] == opener; opener = ',' {
		end := jsonEnd(data[1:]) + 1
		if end == 0 || data[end] != ':' {
			return nil
		}
		key := bytes.TrimSpace(data[1:end])
		data = data[end+1:]
		if len(key) == len(name)+2 && string(key[1:len(key)-1]) == name {
			return data
		}
		end = jsonEnd(data)
		if end < 0 {
			return nil
		}
		data = data[end:]
	}
	return nil
}

// jsonString returns the string at the start of data, unless it has escapes.
func jsonString(data []byte) string {
	rest, quoted := bytes.CutPrefix(bytes.TrimLeft(data, " \t\r\n"), []byte{'"'})
	text, _, closed := bytes.Cut(rest, []byte{'"'})
	if !quoted || !closed || bytes.IndexByte(text, '\\') >= 0 {
		return ""
	}
	return string(text)
}

func (jsonFormat) Message(frame []byte) (message []byte, text bool) { return frame, true }
