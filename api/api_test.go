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
	"regexp"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/apilb/apilb/"

var update = flag.Bool("update", false, "add new lines to the lists; none is ever removed")

// keep compares what there is with a list that may only grow.
func keep(t *testing.T, path string, present []string) {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	listed := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	for _, line := range listed {
		if !slices.Contains(present, line) {
			t.Errorf("api/%s: this would break a released program, so bring it back: %s", path, line)
		}
	}
	all := slices.Compact(slices.Sorted(slices.Values(slices.Concat(listed, present))))
	if *update {
		if err := os.WriteFile(path, []byte(strings.Join(all, "\n")+"\n"), 0o600); err != nil {
			t.Fatal(err)
		}
	} else if added := slices.DeleteFunc(all, func(line string) bool { return slices.Contains(listed, line) }); len(added) > 0 {
		t.Errorf("api/%s: run make generate to list these for good:\n%s", path, strings.Join(added, "\n"))
	}
}

// The reference is generated from the code, and another test keeps it current.
func TestFlagsAndMetricsStay(t *testing.T) {
	page, err := os.ReadFile("../docs/reference.md")
	if err != nil {
		t.Fatal(err)
	}
	var flags, metrics []string
	var section string
	heading, row := regexp.MustCompile(`^## ([a-z][a-z -]*[a-z])`), regexp.MustCompile("^\\| `(.+?)` \\| (.*?) ?\\|")
	for line := range strings.Lines(string(page)) {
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
	keep(t, "flags.txt", flags)
	keep(t, "metrics.txt", metrics)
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
	keep(t, "go.txt", lines)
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
