package textfile

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestReplaceRemovesOnlyWhatAKilledWriterLeft(t *testing.T) {
	dir := t.TempDir()
	files := map[string]struct {
		age  time.Duration
		kept bool
	}{
		".state.apilb-tmp-1": {time.Hour, false},
		".state.apilb-tmp-2": {0, true},
		".state.20200102":    {time.Hour, true},
	}
	for name, f := range files {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.WriteFile(path, nil, 0o600), os.Chtimes(path, time.Time{}, time.Now().Add(-f.age))); err != nil {
			t.Fatal(err)
		}
	}
	if err := Replace(filepath.Join(dir, "state"), nil); err != nil {
		t.Fatal(err)
	}
	for name, f := range files {
		if _, err := os.Stat(filepath.Join(dir, name)); (err == nil) != f.kept {
			t.Errorf("%s: %v", name, err)
		}
	}
}
