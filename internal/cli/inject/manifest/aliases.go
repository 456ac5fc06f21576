package manifest

import (
	"cmp"
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"
)

const (
	mergeKey = "<<"
	// maxCopies bounds what the aliases of one file stand for, since a few lines of them can stand for gigabytes.
	maxCopies = 200_000
)

// expand returns a tree that means the same, and has no anchors, aliases or merge keys.
func (r *reader) expand(node *yaml.Node) (*yaml.Node, error) { return r.copy(node, nil) }

// copy does that beneath the given anchors. A copy of an anchor leaves out its comments, which stay with the original.
func (r *reader) copy(node *yaml.Node, within []*yaml.Node) (*yaml.Node, error) {
	if node.Kind == yaml.AliasNode {
		if slices.Contains(within, node.Alias) {
			return nil, fmt.Errorf("line %d: the anchor &%s contains itself", node.Line, node.Value)
		}
		copied, err := r.copy(node.Alias, append(within, node.Alias))
		if err == nil && len(within) == 0 {
			copied.HeadComment, copied.LineComment, copied.FootComment = node.HeadComment, node.LineComment, node.FootComment
		}
		return copied, err
	}
	copied := *node
	copied.Anchor, copied.Content = "", nil
	if len(within) > 0 {
		copied.HeadComment, copied.LineComment, copied.FootComment = "", "", ""
		r.copies++
		if r.copies > maxCopies {
			return nil, fmt.Errorf("line %d: the aliases stand for more than the limit of %d values", node.Line, maxCopies)
		}
	}
	for _, child := range node.Content {
		child, err := r.copy(child, within)
		if err != nil {
			return nil, err
		}
		copied.Content = append(copied.Content, child)
	}
	if copied.Kind == yaml.MappingNode {
		return &copied, merge(&copied)
	}
	return &copied, nil
}

// merge replaces each merge key of a mapping with the fields that it brings.
func merge(mapping *yaml.Node) error {
	isMerge := func(key *yaml.Node) bool { return key.Tag == "!!merge" }
	if !slices.ContainsFunc(mapping.Content, isMerge) {
		return nil
	}
	own, brought := map[string]bool{}, map[string]bool{}
	for pair := range slices.Chunk(mapping.Content, 2) {
		own[pair[0].Value] = true
	}
	var content []*yaml.Node
	earlier := map[string]bool{}
	for pair := range slices.Chunk(mapping.Content, 2) {
		key, sources := pair[0], pair[1:]
		if !isMerge(key) {
			content, earlier[key.Value] = append(content, pair...), true
			continue
		}
		if pair[1].Kind == yaml.SequenceNode {
			sources = pair[1].Content
		}
		comment := cmp.Or(key.HeadComment, pair[1].LineComment)
		for _, source := range sources {
			if source.Kind != yaml.MappingNode {
				return fmt.Errorf("line %d: << must merge a set of fields", key.Line)
			}
			for field := range slices.Chunk(source.Content, 2) {
				name := field[0].Value
				if earlier[name] {
					return fmt.Errorf("line %d: << brings %q, which is also set above it, and parsers differ on which wins: put << first", key.Line, name)
				}
				if !own[name] && !brought[name] {
					field[0].HeadComment, comment = cmp.Or(comment, field[0].HeadComment), ""
					content, brought[name] = append(content, field...), true
				}
			}
		}
	}
	mapping.Content = content
	return nil
}
