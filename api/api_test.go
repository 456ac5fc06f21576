package api

import (
	"flag"
	"fmt"
	"go/constant"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/apilb/apilb/"

var update = flag.Bool("update", false, "bring the lists up to date, if the changelog explains each removal")

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return strings.ReplaceAll(string(text), "\r", "")
}

// keep compares what there is with a list. A line is listed once a user's page shows
// it, so taking it off the page does not free it: only the changelog does.
func keep(t *testing.T, path string, present, shown []string) {
	t.Helper()
	listed := strings.FieldsFunc(read(t, path), func(r rune) bool { return r == '\n' })
	next, broken := revise(listed, present, shown, read(t, "../CHANGELOG.md"))
	for _, line := range broken {
		t.Errorf("api/%s: this would break a released program, so bring it back, or tell users in CHANGELOG.md what to do about `%s`: %s", path, nameOf(line), line)
	}
	if *update {
		if err := os.WriteFile(path, []byte(strings.Join(next, "\n")+"\n"), 0o600); err != nil {
			t.Fatal(err)
		}
	} else if !slices.Equal(next, listed) {
		t.Errorf("api/%s: run make generate, to add %q and to drop %q", path, without(next, listed), without(listed, next))
	}
}

// revise returns the list as it should be, and those of its lines that have gone with no word in the changelog's newest section.
func revise(listed, present, shown []string, changelog string) (next, broken []string) {
	_, newest, _ := strings.Cut(changelog, "\n## ")
	newest, _, _ = strings.Cut(newest, "\n## ")
	explained := slices.DeleteFunc(without(listed, present), func(line string) bool { return !strings.Contains(newest, "`"+nameOf(line)+"`") })
	kept := without(listed, explained)
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(kept, shown)))), without(kept, present)
}

func without(lines, others []string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) })
}

// nameOf returns what a user calls a line: clientlb.Balancer.Close, apilb proxy --listen, or a metric's name.
func nameOf(line string) string {
	words := strings.Fields(line)
	switch {
	case len(words) > 3 && words[1] == "method":
		return words[0] + "." + words[3]
	case strings.Contains(words[0], "."):
		return words[0]
	default:
		name, _, _ := strings.Cut(line, "{")
		return name
	}
}

// shownOn returns the lines of the Go API that the pages show: by a string constant's value or, outside pkg/, by their last name.
func shownOn(pages string, lines []string) []string {
	has := func(word string) bool {
		return regexp.MustCompile(`\b` + regexp.QuoteMeta(word) + `\b`).MatchString(pages)
	}
	var shown []string
	for _, line := range lines {
		name := nameOf(line)
		_, value, isText := strings.Cut(strings.TrimSuffix(line, `"`), ` = "`)
		if isText && has(value) || !strings.HasPrefix(line, "pkg/") && has(name[strings.LastIndex(name, ".")+1:]) {
			shown = append(shown, line)
		}
	}
	return shown
}

func userPages(t *testing.T) string {
	t.Helper()
	docs, _ := filepath.Glob("../docs/*.md")
	examples, _ := filepath.Glob("../examples/*/*.go")
	pages := read(t, "../README.md")
	for _, path := range slices.Concat(without(docs, []string{filepath.FromSlash("../docs/architecture.md"), filepath.FromSlash("../docs/contributing.md")}), examples) {
		pages += read(t, path)
	}
	return pages
}

func TestOnlyAnExplainedOrUnseenRemovalPasses(t *testing.T) {
	const method, flag, metric = "clientlb.Balancer method (*Balancer) Close func() error", "apilb proxy --listen", "apilb_up{server, zone}"
	const page, heading = "Call `lb.Close()`. The cluster is `etcd`.", "# Changelog\n\n## Next\n"
	for _, test := range []struct {
		line, changelog string
		breaks          bool
	}{
		{method, heading, true},
		{method, heading + "Stop calling `clientlb.Balancer.Close`.", false},
		{method, heading + "Stop using `clientlb.Balancer.CloseAll`.", true},
		{method, heading + "\n## Earlier\nStop calling `clientlb.Balancer.Close`.", true},
		{"clientlb.Options.Unseen string", heading, false},
		{"pkg/snapshot.Close func()", heading, false},
		{`pkg/snapshot.Etcd const untyped string = "etcd"`, heading, true},
		{flag, heading + "Drop `apilb run --listen`.", true},
		{flag, heading + "Drop `apilb proxy --listen`.", false},
		{metric, heading, true},
		{metric, heading + "Do not alert on `apilb_up`.", false},
	} {
		released := []string{test.line}
		shown := released
		if test.line != flag && test.line != metric {
			shown = shownOn(page, released)
		}
		listed, _ := revise(nil, released, shown, heading)
		next, broken := revise(listed, nil, nil, test.changelog)
		if (len(broken) > 0) != test.breaks || !slices.Equal(next, broken) {
			t.Errorf("removing %q with %q: %q break, and %q stay listed", test.line, test.changelog, broken, next)
		}
	}
}

// The reference is generated from the code, and another test keeps it current.
func TestFlagsAndMetricsStay(t *testing.T) {
	var flags, metrics []string
	var section string
	heading, row := regexp.MustCompile(`^## ([a-z][a-z -]*[a-z])`), regexp.MustCompile("^\\| `(.+?)` \\| (.*?) ?\\|")
	for line := range strings.Lines(read(t, "../docs/reference.md")) {
		if m := heading.FindStringSubmatch(line); m != nil {
			section = m[1]
		} else if m := row.FindStringSubmatch(line); m != nil && strings.HasSuffix(section, "metrics") {
			metrics = append(metrics, fmt.Sprintf("%s{%s}", m[1], m[2]))
		} else if m != nil {
			for name := range strings.SplitSeq(m[1], ", ") {
				flags = append(flags, section+" "+name)
			}
		}
	}
	keep(t, "flags.txt", flags, flags)
	keep(t, "metrics.txt", metrics, metrics)
}

// buf breaking covers proto/.
func TestGoAPIStays(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "list", "-export", fmt.Sprint("-race=", race), "-f", "{{.ImportPath}} {{.Export}}",
		module+"clientlb", module+"etcdlb", module+"pkg/...").Output()
	if err != nil {
		t.Fatal(err)
	}
	var lines []string
	for entry := range strings.Lines(string(out)) {
		path, export, _ := strings.Cut(strings.TrimSpace(entry), " ")
		// Go runs a test again only if something that the test itself read has changed.
		if _, err := os.ReadDir("../" + strings.TrimPrefix(path, module)); err != nil {
			t.Fatal(err)
		}
		pkg, err := importer.ForCompiler(token.NewFileSet(), "gc", func(string) (io.ReadCloser, error) { return os.Open(export) }).Import(path)
		if err != nil {
			t.Fatal(err)
		}
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() {
				lines = append(lines, features(object)...)
			}
		}
	}
	for _, line := range lines {
		if strings.Contains(line, "internal/") {
			t.Errorf("an internal type is exposed: %s", line)
		}
	}
	keep(t, "go.txt", lines, shownOn(userPages(t), lines))
}

// features gives one line for each thing that a program may rely on.
func features(object types.Object) []string {
	name := spell(object.Pkg()) + "." + object.Name()
	if c, is := object.(*types.Const); is && c.Val().Kind() == constant.String {
		return []string{fmt.Sprintf("%s const %s = %s", name, describe(c.Type()), c.Val().ExactString())}
	} else if is {
		return []string{name + " const " + describe(c.Type())}
	}
	named, isNamed := types.Unalias(object.Type()).(*types.Named)
	// An alias is a program's only name for an internal type, so the fields and methods are listed under it.
	isNamed = isNamed && (named.Obj() == object || strings.HasPrefix(spell(named.Obj().Pkg()), "internal/"))
	if _, isType := object.(*types.TypeName); !isType {
		return []string{name + " " + describe(object.Type())}
	} else if !isNamed {
		return []string{name + " = " + describe(types.Unalias(object.Type()))}
	}

	var lines []string
	if fields, is := named.Underlying().(*types.Struct); is {
		lines = append(lines, name+" struct")
		for f := range fields.Fields() {
			if f.Exported() {
				lines = append(lines, name+"."+f.Name()+" "+describe(f.Type()))
			}
		}
	} else {
		lines = append(lines, name+" "+describe(named.Underlying()))
	}
	for prefix, receiver := range map[string]types.Type{"": named, "*": types.NewPointer(named)} {
		for m := range types.NewMethodSet(receiver).Methods() {
			if m.Obj().Exported() {
				lines = append(lines, fmt.Sprintf("%s method (%s%s) %s %s", name, prefix, object.Name(), m.Obj().Name(), describe(m.Type())))
			}
		}
	}
	return lines
}

// describe leaves out the names of parameters, which may change.
func describe(t types.Type) string {
	signature, is := t.(*types.Signature)
	if !is {
		return types.TypeString(t, spell)
	}
	unnamed := func(tuple *types.Tuple) *types.Tuple {
		var all []*types.Var
		for v := range tuple.Variables() {
			all = append(all, types.NewParam(token.NoPos, nil, "", v.Type()))
		}
		return types.NewTuple(all...)
	}
	return types.TypeString(types.NewSignatureType(nil, nil, nil, unnamed(signature.Params()), unnamed(signature.Results()), signature.Variadic()), spell)
}

func spell(pkg *types.Package) string { return strings.TrimPrefix(pkg.Path(), module) }
