package textfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

// conflict stands in a tree for a key that was given two values.
type conflict [2]any

func set(fields map[string]any, key string, value any) {
	if other, twice := fields[key]; twice && !reflect.DeepEqual(other, value) {
		value = conflict{other, value}
	}
	fields[key] = value
}

// parse returns JSON or YAML as a tree of maps, slices and scalars. YAML's scalars are the text that was written, or nil.
func parse(text []byte) (any, error) {
	// The YAML parser refuses some valid JSON, such as "\/" or a stray tab.
	if json.Valid(text) {
		decoder := json.NewDecoder(bytes.NewReader(text))
		decoder.UseNumber()
		return parseJSON(decoder), nil
	}
	var found any
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		var tree any
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			return found, nil
		}
		if err == nil {
			asWritten(&document)
			err = document.Decode(&tree)
		}
		switch {
		case err != nil:
			return nil, explain(err, text)
		case tree != nil && found != nil:
			return nil, fmt.Errorf(`line %d: a second document starts here: remove the "---", or all that follows it`, document.Line)
		case tree != nil:
			found = tree
		}
	}
}

// parseJSON reads one value of valid JSON, and notices a repeated key, which encoding/json does not.
func parseJSON(decoder *json.Decoder) any {
	token, _ := decoder.Token()
	switch token {
	case json.Delim('['):
		items := []any{}
		for decoder.More() {
			items = append(items, parseJSON(decoder))
		}
		_, _ = decoder.Token()
		return items
	case json.Delim('{'):
		fields := map[string]any{}
		for decoder.More() {
			key, _ := parseJSON(decoder).(string)
			set(fields, key, parseJSON(decoder))
		}
		_, _ = decoder.Token()
		return fields
	}
	return token
}

// asWritten keeps YAML from guessing that a node called "no" is false, or that 050 is forty.
func asWritten(parent *yaml.Node) {
	for i, node := range parent.Content {
		isKey := parent.Kind == yaml.MappingNode && i%2 == 0
		// To YAML, {drain} gives drain no value, which is the opposite of what it seems to say.
		bare := parent.Style&yaml.FlowStyle != 0 && !isKey && i > 0 && node.Value == "" &&
			node.Line == parent.Content[i-1].Line && node.Column == parent.Content[i-1].Column+len(parent.Content[i-1].Value)
		if node.Kind == yaml.ScalarNode && node.Tag != "!!merge" && (node.Tag != "!!null" || isKey || bare) {
			node.Tag = "!!str"
		}
		asWritten(node)
	}
}

var bareIPv6 = regexp.MustCompile(`(?:^|[\s{\[,])(\[[[:xdigit:].]*:[[:xdigit:].]*:[[:xdigit:]:.]*\](?::\d+)?)`)

func explain(err error, text []byte) error {
	for i, line := range strings.Split(string(text), "\n") {
		line, _, _ = strings.Cut(line, "#")
		if match := bareIPv6.FindStringSubmatch(line); match != nil {
			return fmt.Errorf("line %d: YAML takes an address in brackets for a list: put it in quotes, as %q", i+1, match[1])
		}
	}
	return fmt.Errorf("not valid JSON or YAML: %w", err)
}
