package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"

	"go.yaml.in/yaml/v3"
)

// fromJSON returns a document for each value, if the text is one or more JSON objects, as jq prints them.
// The YAML parser refuses some valid JSON, such as "\/" or a stray tab.
func fromJSON(text []byte, line int) (documents []*yaml.Node, isJSON bool) {
	if !bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) {
		return nil, false
	}
	// Decode checks the syntax and bounds the depth, so that the tokens need no checks.
	for check := json.NewDecoder(bytes.NewReader(text)); ; {
		if err := check.Decode(new(json.RawMessage)); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, false
		}
	}
	t := tokens{Decoder: json.NewDecoder(bytes.NewReader(text)), text: text, line: line}
	t.UseNumber()
	for t.More() {
		documents = append(documents, &yaml.Node{Kind: yaml.DocumentNode, Content: []*yaml.Node{t.value()}})
	}
	return documents, true
}

type tokens struct {
	*json.Decoder
	text []byte
	// line is that of the byte at counted.
	line    int
	counted int64
}

func (t *tokens) value() *yaml.Node {
	token, _ := t.Token()
	t.line += bytes.Count(t.text[t.counted:t.InputOffset()], []byte("\n"))
	t.counted = t.InputOffset()
	node := &yaml.Node{Kind: yaml.ScalarNode, Line: t.line}
	switch token := token.(type) {
	case json.Delim:
		node.Kind = yaml.MappingNode
		if token == '[' {
			node.Kind = yaml.SequenceNode
		}
		for t.More() {
			node.Content = append(node.Content, t.value())
		}
		_, _ = t.Token()
	case string:
		node = textNode(token)
		node.Line = t.line
	case nil:
		node.Value = "null"
	default:
		node.Value = fmt.Sprint(token)
	}
	return node
}

// otherInYAML11 matches what the library takes for text, and kubectl's older YAML for a boolean, a number or a merge key.
var otherInYAML11 = regexp.MustCompile(`^(?i:y|n|yes|no|on|off|<<|=|[-+]?[0-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?)$`)

func textNode(text string) *yaml.Node {
	node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text}
	if otherInYAML11.MatchString(text) {
		node.Style = yaml.DoubleQuotedStyle
	}
	return node
}

// Value is a tree that can be put in one place of a document.
type Value struct{ node *yaml.Node }

// Text returns a string as a value.
func Text(text string) Value { return Value{textNode(text)} }

// Struct returns a struct of the Kubernetes API as a value. Those always marshal.
func Struct[T any](value T) Value {
	text, err := json.Marshal(value)
	documents, isJSON := fromJSON(text, 0)
	if !isJSON {
		panic(fmt.Sprintf("%T is no JSON object: %v", value, err))
	}
	return Value{documents[0].Content[0]}
}
