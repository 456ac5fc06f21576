package manifest

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Field is a place in an object, which may be absent. Reading one of the wrong type gives
// a zero value, and records an error that every field of the object returns from Err.
type Field struct {
	// node is what an item or an object holds. A mapping's field is looked up on each use, since edits make and remove it.
	node   *yaml.Node
	parent *Field
	// key is a mapping's key, or an item's index in brackets.
	key   string
	fault *error
}

// Err returns the first error in reading the object.
func (f Field) Err() error { return *f.fault }

// Path is the way to the field from the top of its object, such as spec.containers[0].env.
func (f Field) Path() string {
	if f.parent == nil {
		return ""
	}
	if strings.HasPrefix(f.key, "[") {
		return f.parent.Path() + f.key
	}
	return strings.TrimPrefix(f.parent.Path()+"."+f.key, ".")
}

// Errorf returns an error that starts with the field's line and path.
func (f Field) Errorf(format string, args ...any) error {
	at := f
	for at.value() == nil {
		at = *at.parent
	}
	return fmt.Errorf("line %d: %s %s", at.value().Line, cmp.Or(f.Path(), "the object"), fmt.Sprintf(format, args...))
}

func (f Field) fail(cause string) {
	if *f.fault == nil {
		*f.fault = f.Errorf("%s", cause)
	}
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null" }

// value returns nil for an absent field.
func (f Field) value() *yaml.Node {
	node := f.node
	if node == nil {
		mapping := f.parent.value()
		if at := indexes(mapping, f.key); len(at) > 0 {
			node = mapping.Content[at[0]+1]
		}
	}
	if node != nil && node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// indexes returns where a key is in a node's content, if the node is a mapping.
func indexes(node *yaml.Node, key string) (at []int) {
	if node != nil && node.Kind == yaml.MappingNode {
		for i := 0; i < len(node.Content); i += 2 {
			if node.Content[i].Value == key {
				at = append(at, i)
			}
		}
	}
	return at
}

// as returns the field's value if it is of a kind, and nil if it is absent, null or of another.
func (f Field) as(kind yaml.Kind, name string) *yaml.Node {
	node := f.value()
	if node == nil || isNull(node) {
		return nil
	}
	if node.Kind != kind {
		f.fail("must be " + name)
		return nil
	}
	return node
}

// Get returns a field of a mapping, or one further down for several keys.
func (f Field) Get(keys ...string) Field {
	for _, key := range keys {
		parent := f
		f = Field{parent: &parent, key: key, fault: f.fault}
		if len(indexes(parent.as(yaml.MappingNode, "a set of fields"), key)) > 1 {
			f.fail("is given twice: keep one")
		}
	}
	return f
}

// Items returns the items of a list.
func (f Field) Items() []Field {
	var items []Field
	if list := f.as(yaml.SequenceNode, "a list"); list != nil {
		for i, node := range list.Content {
			items = append(items, Field{node: node, parent: &f, key: fmt.Sprintf("[%d]", i), fault: f.fault})
		}
	}
	return items
}

// Exists reports whether the field is there, even as null.
func (f Field) Exists() bool { return f.value() != nil }

// Text returns a scalar as it is written.
func (f Field) Text() string {
	if node := f.as(yaml.ScalarNode, "text"); node != nil {
		return node.Value
	}
	return ""
}

// Bool returns a boolean, in any of the spellings that kubectl takes, or otherwise if the field is absent.
func (f Field) Bool(otherwise bool) bool {
	if node := f.as(yaml.ScalarNode, "true or false"); node != nil && node.Decode(&otherwise) != nil {
		f.fail("must be true or false")
	}
	return otherwise
}

// Int returns a whole number, and whether the field has one.
func (f Field) Int() (number int64, given bool) {
	node := f.as(yaml.ScalarNode, "a whole number")
	if node != nil && node.Decode(&number) != nil {
		f.fail("must be a whole number, and is " + strconv.Quote(node.Value))
	}
	return number, node != nil
}

// Blank returns how a field that is there, and holds nothing, is written: "[]", "{}", "null", "~" or "".
func (f Field) Blank() (spelling string, blank bool) {
	switch node := f.value(); {
	case node == nil || len(node.Content) > 0:
		return "", false
	case node.Kind == yaml.SequenceNode:
		return "[]", true
	case node.Kind == yaml.MappingNode:
		return "{}", true
	default:
		return node.Value, isNull(node)
	}
}

// SetBlank is the reverse of Blank.
func (f Field) SetBlank(spelling string) {
	node := &yaml.Node{Kind: yaml.ScalarNode, Value: spelling}
	switch {
	case spelling == "[]":
		node = &yaml.Node{Kind: yaml.SequenceNode}
	case spelling == "{}":
		node = &yaml.Node{Kind: yaml.MappingNode}
	case !isNull(node):
		node.Value = "null"
	}
	f.Set(Value{node})
}

// Set gives the field a value, and makes the mappings above it.
func (f Field) Set(value Value) {
	if old := f.value(); old != nil {
		value.node.HeadComment, value.node.LineComment, value.node.FootComment = old.HeadComment, old.LineComment, old.FootComment
		*old = *value.node
	} else if mapping := f.parent.make(yaml.MappingNode, "a set of fields"); mapping != nil {
		mapping.Content = append(mapping.Content, textNode(f.key), value.node)
	}
}

// make is as for a collection that is about to grow.
func (f Field) make(kind yaml.Kind, name string) *yaml.Node {
	if node := f.value(); node == nil || isNull(node) || node.Kind == kind && len(node.Content) == 0 {
		f.Set(Value{&yaml.Node{Kind: kind}})
	}
	return f.as(kind, name)
}

// Prepend puts values at the start of a list, which it makes if need be.
func (f Field) Prepend(values ...Value) {
	if list := f.make(yaml.SequenceNode, "a list"); list != nil {
		for i, value := range values {
			list.Content = slices.Insert(list.Content, i, value.node)
		}
	}
}

// Remove takes the field out of its mapping, or the item out of its list.
func (f Field) Remove() {
	parent := f.parent.value()
	if at := indexes(parent, f.key); len(at) > 0 {
		parent.Content = slices.Delete(parent.Content, at[0], at[0]+2)
	} else if f.node != nil {
		parent.Content = slices.DeleteFunc(parent.Content, func(item *yaml.Node) bool { return item == f.node })
	}
}
