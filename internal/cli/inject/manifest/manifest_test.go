package manifest

import (
	"fmt"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"
)

// mark edits each Pod.
func mark(text string) (string, error) {
	documents, err := Edit([]byte(text), func(o Object) (bool, error) {
		if o.Kind != "Pod" {
			return false, nil
		}
		fields := o.Open()
		fields.Get("spec", "mark").Set(Text("yes"))
		return true, fields.Err()
	})
	return strings.Join(documents, Separator), err
}

const (
	head    = "apiVersion: v1\nkind: Pod\n"
	clean   = head + "metadata:\n  name: a/b\nspec:\n  name: a/b\n"
	marked  = clean + "  mark: \"yes\"\n"
	asJSON  = `{"apiVersion": "v1", "kind": "Pod",	"metadata": {"name": "a\/b"}, "spec": {"name": "a/b"}}`
	service = "apiVersion:   v1\n\nkind: Service # untouched\nspec: &s\n      a: *s\n"
)

func TestFormsOfAManifest(t *testing.T) {
	for name, test := range map[string]struct{ text, want string }{
		"clean":                {clean, marked},
		"no last line end":     {strings.TrimSpace(clean), marked},
		"empty documents":      {"---\n\n--- \n" + clean + "---\n---", marked},
		"an end marker":        {clean + "...\n", marked},
		"JSON":                 {asJSON, marked},
		"a stream of JSON":     {asJSON + "\n" + asJSON + "\n---\n" + asJSON, marked + Separator + marked + Separator + marked},
		"files joined by cat":  {clean + "\ufeff---\n\ufeff" + clean, marked + Separator + marked},
		"an alias":             {head + "metadata: &m\n  name: a/b\nspec: *m\n", marked},
		"a merge key":          {head + "metadata: &m\n  name: a/b\nspec:\n  <<: [*m, {name: loses}]\n", marked},
		"an overridden merge":  {head + "metadata:\n  name: a/b\nspec:\n  <<: {name: loses}\n  name: a/b\n", marked},
		"a merged kind":        {"<<: {apiVersion: v1, kind: Pod}\n" + strings.TrimPrefix(clean, head), marked},
		"others keep the text": {service + "---\n# Only a comment.\n--- # On the marker.\n" + clean, service + "---\n# Only a comment.\n---\n# On the marker.\n" + marked},
	} {
		if got, err := mark(test.text); got != test.want || err != nil {
			t.Errorf("%s: got %v and\n%s", name, err, got)
		}
	}
}

func TestValuesMeanTheSameToKubectl(t *testing.T) {
	for _, text := range []string{
		head + "spec:\n  folded: >\n    one\n    two\n\n      deeper\n    three\n  kept: |+\n\n    a\n\n  indented:\n  - |2\n      a\n    b\n  name: a\n",
		head + "spec: {none: , word: yes, text: 'yes', mode: 0644, date: 2027-01-01, big: 12345678901234567890, tagged: !!str 1}\n",
		`{"apiVersion": "v1", "kind": "Pod", "spec": {"on": ["no", "1e3", 1e3, "0644", "1:30", "1_0", "~", "", null, " a\n b", "\ta\n", "a: b", "\u0085", "2027-01-01"], "<<": {}}}`,
	} {
		out, err := mark(text)
		want, _ := yaml.YAMLToJSON([]byte(text))
		got, _ := yaml.YAMLToJSON([]byte(out))
		if err != nil || len(want) == 0 || strings.Replace(string(got), `"mark":"yes",`, "", 1) != string(want) {
			t.Errorf("got  %s (%v)\nwant %s", got, err, want)
		}
	}
}

func TestErrorsSayWhere(t *testing.T) {
	bomb := head + "l0: &l0 [a, a, a, a, a, a, a, a]\n"
	for i := 1; i < 12; i++ {
		bomb += fmt.Sprintf("l%d: &l%[1]d [%s]\n", i, strings.Repeat(fmt.Sprintf("*l%d, ", i-1), 8))
	}
	for text, want := range map[string]string{
		"a: b\n  c: d\n":    "document 2: not valid YAML or JSON: line 9: ",
		asJSON[:40]:         "document 2: not valid YAML or JSON",
		"replicas: 3\n":     "document 2 at line 8: not a Kubernetes object",
		"hello\n":           "document 2 at line 8: not a Kubernetes object",
		"kind: [Pod]\n":     "document 2: line 8: kind must be text",
		clean + clean:       "apiVersion is given twice",
		clean + "...\na: b": "document 2: not valid YAML or JSON",
		"{\"apiVersion\": \"v1\", \"kind\": \"List\",\n\"items\": [" + asJSON + ",\n{}]}": "document 2, item 2 at line 10: not a Kubernetes object",
		head + "spec: &s {a: *s}\n":         "the anchor &s contains itself",
		head + "spec: {a: 1, <<: {a: 2}}\n": "put << first",
		head + "spec: {<<: a}\n":            "must merge a set of fields",
		bomb:                                "more than the limit of 200000 values",
		head + "spec: " + strings.Repeat("[", 300) + strings.Repeat("]", 300): "document 2: it is nested deeper than the limit of 200",
		"name: caf\xe9\n": "not UTF-8",
	} {
		if out, err := mark(clean + "---\n" + text); out != "" || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q: got %v, want %q", text, err, want)
		}
	}
}
