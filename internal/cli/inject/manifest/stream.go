// Package manifest edits Kubernetes manifests as YAML trees, so that comments, the order
// of keys and unknown fields survive. A document that is not edited keeps its text.
package manifest

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

// Separator goes between the documents that Edit returns.
const Separator = "---\n"

const (
	byteOrderMark = "\ufeff"
	// maxDepth is several times that of a large CRD. Indentation grows with the square of the depth.
	maxDepth = 200
)

// marker starts a document. YAML allows such a line nowhere else, and kubectl splits its input
// there too. The byte order mark is that of a second file, as cat leaves it.
var marker = regexp.MustCompile(`(?m)^\x{feff}?---(?:[ \t]+|$)\n?`)

// Object is a Kubernetes object: a document, or an item of a list.
type Object struct {
	APIVersion, Kind string
	// Place names the object and says where it is, for messages.
	Place string

	node   *yaml.Node
	reader *reader
}

// Open returns the object's fields, with each alias replaced by a copy of its anchor, so that an edit changes one place.
func (o Object) Open() Field {
	fault := new(error)
	if expanded, err := o.reader.expand(o.node); err != nil {
		*fault = err
	} else {
		*o.node = *expanded
	}
	return Field{node: o.node, fault: fault}
}

// Peek returns the object's fields for reading alone. It is cheaper than Open, and sees no field that a merge key brings.
func (o Object) Peek() Field { return Field{node: o.node, fault: new(error)} }

// Editor is called for each object, and reports whether it changed it.
type Editor func(Object) (changed bool, err error)

type reader struct {
	edit Editor
	// documents counts those that are not empty, and copies the values that aliases stood for.
	documents, copies int
}

// Edit returns the documents of a text that textfile has cleaned, as YAML. It drops those that are blank.
func Edit(text []byte, edit Editor) ([]string, error) {
	if !utf8.Valid(text) {
		return nil, errors.New("the text is not UTF-8: save it as that")
	}
	r := &reader{edit: edit}
	var documents []string
	line := 1
	for rest := text; len(rest) > 0; {
		part, next := rest, len(rest)
		if at := marker.FindIndex(rest); at != nil {
			part, next = rest[:at[0]], at[1]
		}
		edited, err := r.part(bytes.TrimPrefix(part, []byte(byteOrderMark)), line)
		if err != nil {
			return nil, err
		}
		documents = append(documents, edited...)
		line += bytes.Count(rest[:next], []byte("\n"))
		rest = rest[next:]
	}
	return documents, nil
}

// part edits what lies between two markers: one document of YAML, or any number of JSON.
func (r *reader) part(text []byte, line int) ([]string, error) {
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, nil
	}
	roots, isJSON := fromJSON(text, line)
	if !isJSON {
		root, err := fromYAML(text, line)
		if err != nil {
			return nil, fmt.Errorf("document %d: not valid YAML or JSON: %w", r.documents+1, err)
		}
		roots = []*yaml.Node{root}
	}
	var documents []string
	for _, root := range roots {
		changed, err := r.document(root)
		if err != nil {
			return nil, err
		}
		document := strings.TrimSuffix(string(text), "\n") + "\n"
		if changed || isJSON {
			if document, err = encode(root); err != nil {
				return nil, fmt.Errorf("document %d: %w", r.documents, err)
			}
		}
		documents = append(documents, document)
	}
	return documents, nil
}

// fromYAML parses one document, which starts at a line of its file.
func fromYAML(text []byte, line int) (*yaml.Node, error) {
	var root, second yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	err := decoder.Decode(&root)
	if err == nil {
		err = decoder.Decode(&second)
	}
	switch {
	case errors.Is(err, io.EOF):
		walk(&root, func(n *yaml.Node) { n.Line += line - 1 })
		return &root, nil
	case err == nil:
		return nil, fmt.Errorf(`line %d: put a line with "---" before the next document`, second.Line+line-1)
	case line > 1:
		// The library has its line number only in the error's text.
		return fromYAML(append(bytes.Repeat([]byte("\n"), line-1), text...), 1)
	}
	return nil, errors.New(strings.TrimPrefix(err.Error(), "yaml: "))
}

func (r *reader) document(root *yaml.Node) (changed bool, err error) {
	if len(root.Content) == 0 || isNull(root.Content[0]) {
		return false, nil
	}
	r.documents++
	if depth(root) > maxDepth {
		return false, fmt.Errorf("document %d: it is nested deeper than the limit of %d", r.documents, maxDepth)
	}
	return r.object(root.Content[0], fmt.Sprint("document ", r.documents), Object{})
}

// object edits an object, or the items of a list. Those of a list from an apiserver have no kind of their own, and take the implied one.
func (r *reader) object(node *yaml.Node, position string, implied Object) (changed bool, err error) {
	o := Object{node: node, reader: r}
	head := o.Peek()
	if head.Get(mergeKey).Exists() {
		head = o.Open()
	}
	o.APIVersion, o.Kind = cmp.Or(head.Get("apiVersion").Text(), implied.APIVersion), cmp.Or(head.Get("kind").Text(), implied.Kind)
	if node.Kind != yaml.MappingNode || head.Err() == nil && (o.APIVersion == "" || o.Kind == "") {
		return false, fmt.Errorf("%s at line %d: not a Kubernetes object, which has an apiVersion and a kind", position, node.Line)
	}
	if err := head.Err(); err != nil {
		return false, fmt.Errorf("%s: %w", position, err)
	}
	// A name that cannot be read is no reason to refuse an object.
	name := o.Peek().Get("metadata", "name").Text()
	o.Place = fmt.Sprintf("%s, %s %q", position, o.Kind, name)

	itemKind, isList := strings.CutSuffix(o.Kind, "List")
	if !isList || !head.Get("items").Exists() {
		if changed, err = r.edit(o); err != nil {
			err = fmt.Errorf("%s: %w", o.Place, err)
		}
		return changed, err
	}
	list := o.Open()
	items := list.Get("items").Items()
	if err := list.Err(); err != nil {
		return false, fmt.Errorf("%s: %w", position, err)
	}
	for i, item := range items {
		edited, err := r.object(item.node, fmt.Sprintf("%s, item %d", position, i+1), Object{APIVersion: o.APIVersion, Kind: itemKind})
		if err != nil {
			return false, err
		}
		changed = changed || edited
	}
	return changed, nil
}

func walk(node *yaml.Node, visit func(*yaml.Node)) {
	visit(node)
	for _, child := range node.Content {
		walk(child, visit)
	}
}

func depth(node *yaml.Node) int {
	deepest := 0
	for _, child := range node.Content {
		deepest = max(deepest, depth(child))
	}
	return deepest + 1
}
