package manifest

import (
	"errors"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// encode lays a document out as kubectl does, and makes sure that the text means what the tree does.
func encode(root *yaml.Node) (string, error) {
	prepare(root, false)
	text, faithful := emit(root)
	if !faithful {
		return "", errors.New("it cannot be written again as YAML with the same meaning: convert it to JSON first")
	}
	return text, nil
}

// prepare changes what the library would write wrongly.
func prepare(node *yaml.Node, inFlow bool) {
	switch {
	case inFlow && isNull(node) && node.Value == "":
		node.Value = "null"
	case node.Kind == yaml.ScalarNode && strings.Contains(node.Value, "\n"):
		// Folded text gains blank lines, and a block that starts with a space or a line end may lose it.
		for _, node.Style = range []yaml.Style{node.Style, yaml.LiteralStyle, yaml.DoubleQuotedStyle} {
			list := &yaml.Node{Kind: yaml.SequenceNode, Content: []*yaml.Node{node}}
			if _, faithful := emit(&yaml.Node{Kind: yaml.DocumentNode, Content: []*yaml.Node{list}}); faithful {
				break
			}
		}
	case node.Kind == yaml.MappingNode:
		// A comment at the end of a key's line belongs to the key only if the value starts on the next.
		for pair := range slices.Chunk(node.Content, 2) {
			from, to := pair[0], pair[1]
			if len(to.Content) > 0 && to.Style&yaml.FlowStyle == 0 {
				from, to = to, from
			}
			if to.LineComment == "" {
				to.LineComment, from.LineComment = from.LineComment, ""
			}
		}
	}
	for _, child := range node.Content {
		prepare(child, inFlow || node.Style&yaml.FlowStyle != 0)
	}
}

func emit(root *yaml.Node) (text string, faithful bool) {
	var out strings.Builder
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	encoder.CompactSeqIndent()
	var again yaml.Node
	if errors.Join(encoder.Encode(root), encoder.Close()) != nil || yaml.Unmarshal([]byte(out.String()), &again) != nil {
		return "", false
	}
	return out.String(), same(root, &again)
}

func same(a, b *yaml.Node) bool {
	return a.Kind == b.Kind && a.Value == b.Value && a.ShortTag() == b.ShortTag() && slices.EqualFunc(a.Content, b.Content, same)
}
