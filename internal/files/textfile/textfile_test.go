package textfile

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const clean = "name: é\ncount: 1\n"

func write(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestAFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	crlf := strings.ReplaceAll(clean, "\n", "\r\n")
	little, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
	big, _ := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(clean)
	for _, saved := range []string{clean, crlf, strings.ReplaceAll(clean, "\n", "\r"), "\ufeff" + crlf, little, big} {
		path := write(t, saved)
		if got, err := Read(path, 100); string(got) != clean || err != nil {
			t.Errorf("%q read as %q, %v", saved, got, err)
		}
		// An edit that changes nothing leaves the bytes alone.
		for _, edit := range []struct{ add, want string }{{"", saved}, {"# more\n", clean + "# more\n"}} {
			err := Edit(path, func(text []byte) ([]byte, error) { return append(text, edit.add...), nil })
			if got, _ := os.ReadFile(path); string(got) != edit.want || err != nil {
				t.Errorf("%q with %q became %q, %v", saved, edit.add, got, err)
			}
		}
	}
}

func TestReadStopsAtItsLimit(t *testing.T) {
	for size, refused := range map[int]bool{1024: false, 1025: true} {
		if _, err := Read(write(t, strings.Repeat("x", size)), 1024); (err != nil) != refused {
			t.Errorf("%d bytes: got %v", size, err)
		}
	}
}

func TestEditsExcludeEachOtherAndAFailedOneChangesNothing(t *testing.T) {
	path, failure := write(t, clean), errors.New("no")
	err := Edit(path, func([]byte) ([]byte, error) {
		if err := Edit(path, func(text []byte) ([]byte, error) { return bytes.ToUpper(text), nil }); err == nil || !strings.Contains(err.Error(), path+".lock") {
			t.Errorf("a second edit gave %v", err)
		}
		return []byte("torn"), failure
	})
	got, _ := os.ReadFile(path)
	files, _ := os.ReadDir(filepath.Dir(path))
	if !errors.Is(err, failure) || string(got) != clean || len(files) != 1 {
		t.Errorf("got %v, %q and the files %v", err, got, files)
	}
}

func TestDecode(t *testing.T) {
	type fields struct {
		Name  string
		Count int
	}
	for text, problem := range map[string]string{
		"name: a/b\ncount: 1":                     "",
		"  NAME:   a/b  \n  Count: 1\n\n":         "",
		"{name: a/b, count: 1}":                   "",
		"\t{\"name\": \"a\\/b\", \"count\": 1}\n": "",
		"name: a\nname: b":                        "line 2",
		"name: a/b\ncount: 1\nCount: 01":          "",
		`{" name ": "a/b", "count": 1}`:           "",
		"count: 1\nCount: 2":                      "given twice",
		"count: 1.5":                              "must be a whole number",
		`{"name": 10}`:                            "must be text",
		"count: many":                             "must be a whole number",
		"name: [a]":                               "must be text",
		"[1]":                                     "must be a set of fields",
		"colour: red":                             `"colour"`,
	} {
		var got fields
		err := Decode([]byte(text), &got, true)
		if problem == "" && (err != nil || got != fields{"a/b", 1}) || problem != "" && (err == nil || !strings.Contains(err.Error(), problem)) {
			t.Errorf("%q: got %+v, %v; want %q", text, got, err, problem)
		}
	}
	if err := Decode([]byte("colour: red"), &fields{}, false); err != nil {
		t.Errorf("when not strict, got %v", err)
	}
}
