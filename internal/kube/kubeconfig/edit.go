package kubeconfig

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	yamlv3 "go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/yaml"
)

// SetAlternates returns a kubeconfig's text with one cluster's alternateServers
// replaced. In block YAML only the extension's own lines change. JSON and flow
// YAML are written out anew. A result that says anything else differently is refused.
func SetAlternates(text []byte, clusterName string, servers []string) ([]byte, error) {
	extension, rest, err := split(text, clusterName)
	if err != nil || slices.Equal(extension.AlternateServers, servers) {
		return text, err
	}
	extension.AlternateServers = servers
	var document yamlv3.Node
	if err := yamlv3.Unmarshal(text, &document); err != nil {
		return nil, err
	}
	cluster := field(named(field(document.Content[0], "clusters"), clusterName), "cluster")
	if cluster == nil {
		return nil, fmt.Errorf("cluster %q is not written out in it", clusterName)
	}
	value, _ := json.Marshal(extension) // Plain fields cannot fail.
	for _, edit := range []func() []byte{
		func() []byte { return splice(text, cluster, string(value)) },
		func() []byte { return rewrite(text, &document, cluster, value) },
	} {
		edited := edit()
		got, gotRest, err := split(edited, clusterName)
		if err == nil && slices.Equal(got.AlternateServers, servers) && got.XDSBootstrap == extension.XDSBootstrap && reflect.DeepEqual(rest, gotRest) {
			return edited, nil
		}
	}
	return nil, errors.New("the extension cannot be added without changing something else, perhaps through a YAML anchor; add it by hand")
}

// split returns a cluster's extension, and all else that the text says.
func split(text []byte, clusterName string) (Extension, *clientcmdapi.Config, error) {
	config, err := clientcmd.Load(text)
	if err != nil {
		return Extension{}, nil, err
	}
	cluster := config.Clusters[clusterName]
	if cluster == nil {
		return Extension{}, nil, fmt.Errorf("it has no cluster %q", clusterName)
	}
	extension, err := extensionOf(cluster)
	maps.DeleteFunc(cluster.Extensions, func(name string, _ runtime.Object) bool { return isOurs(name) })
	return extension, config, err
}

func key(mapping *yamlv3.Node, name string) int {
	for i := 0; mapping != nil && mapping.Kind == yamlv3.MappingNode && i < len(mapping.Content); i += 2 {
		if mapping.Content[i].Value == name {
			return i
		}
	}
	return -1
}

func field(mapping *yamlv3.Node, name string) *yamlv3.Node {
	if i := key(mapping, name); i >= 0 {
		return mapping.Content[i+1]
	}
	return nil
}

func named(list *yamlv3.Node, name string) *yamlv3.Node {
	if list == nil {
		return nil
	}
	for _, item := range list.Content {
		if n := field(item, "name"); n != nil && (n.Value == name || name == ExtensionName && isOurs(n.Value)) {
			return item
		}
	}
	return nil
}

// splice edits the text by lines, assuming block style.
func splice(text []byte, cluster *yamlv3.Node, value string) []byte {
	lines := strings.Split(string(text), "\n")
	indentOf := func(line string) int { return len(line) - len(strings.TrimLeft(line, " ")) }
	insert := func(before *yamlv3.Node, added ...string) {
		pad := strings.Repeat(" ", indentOf(lines[before.Line-1]))
		for i := range added {
			added[i] = pad + added[i]
		}
		lines = slices.Insert(lines, before.Line-1, added...)
	}
	entry := []string{"- name: " + ExtensionName, "  extension: " + value}
	extensions := field(cluster, "extensions")
	ours := named(extensions, ExtensionName)
	switch i := key(ours, "extension"); {
	case len(cluster.Content) == 0:
		return nil
	case extensions == nil:
		insert(cluster.Content[0], append([]string{"extensions:"}, entry...)...)
	case ours == nil && len(extensions.Content) > 0:
		insert(extensions.Content[0], entry...)
	case i >= 0 && ours.Content[i].Column <= len(lines[ours.Content[i].Line-1]):
		start, column := ours.Content[i].Line-1, ours.Content[i].Column-1
		end := start + 1
		for end < len(lines) && indentOf(lines[end]) > column {
			end++
		}
		lines = slices.Replace(lines, start, end, lines[start][:column]+"extension: "+value)
	}
	return []byte(strings.Join(lines, "\n"))
}

// rewrite edits the parsed document, which keeps comments and order but not layout.
func rewrite(text []byte, document, cluster *yamlv3.Node, value []byte) []byte {
	var parsed yamlv3.Node
	if yamlv3.Unmarshal(fmt.Appendf(nil, "extensions: [{name: %s, extension: %s}]", ExtensionName, value), &parsed) != nil {
		return nil
	}
	pair := parsed.Content[0].Content
	if old := field(cluster, "extensions"); old == nil {
		cluster.Content = append(cluster.Content, pair...)
	} else {
		ours := named(old, ExtensionName)
		pair[1].Content = append(slices.DeleteFunc(old.Content, func(item *yamlv3.Node) bool { return item == ours }), pair[1].Content...)
		*old = *pair[1]
	}
	var out bytes.Buffer
	encoder := yamlv3.NewEncoder(&out)
	encoder.SetIndent(2)
	encoder.CompactSeqIndent()
	if encoder.Encode(document) != nil {
		return nil
	}
	if !json.Valid(text) {
		return out.Bytes()
	}
	compact, err := yaml.YAMLToJSON(out.Bytes())
	out.Reset()
	if err != nil || json.Indent(&out, compact, "", "  ") != nil {
		return nil
	}
	return append(out.Bytes(), '\n')
}
