package trustbundle

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/testutil/testpki"
)

func must[V any](value V, err error) V {
	if err != nil {
		panic(err)
	}
	return value
}

func TestTheBundleFollowsTheClustersCAInPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, first, next := t.TempDir(), testpki.NewCA("first"), testpki.NewCA("next")
		b := Bundle{Path: filepath.Join(dir, "bundle.crt"), Own: testpki.NewCA("own").Cert}
		b.ClusterFile, _ = first.Write(dir, "cluster")
		must(0, os.WriteFile(b.Path, nil, 0o600))
		// As a bind mount does, a hard link stays with the file and not with its name.
		mounted := filepath.Join(dir, "mounted")
		must(0, os.Link(b.Path, mounted))
		must(0, b.Write())
		if mode := must(os.Stat(mounted)).Mode(); mode != 0o644 {
			t.Errorf("it has mode %v", mode)
		}
		var failures atomic.Int32
		go b.Follow(t.Context(), func(error) { failures.Add(1) })
		synctest.Wait()
		for _, step := range []struct {
			name          string
			cluster, want []byte
		}{
			{"a second CA", slices.Concat(first.Cert, next.Cert), slices.Concat(first.Cert, next.Cert)},
			{"the first dropped", next.Cert, next.Cert},
			{"a key in the file", slices.Concat(first.Key, first.Cert), first.Cert},
			{"an empty file", nil, first.Cert},
		} {
			must(0, os.WriteFile(b.ClusterFile, step.cluster, 0o600))
			time.Sleep(period)
			synctest.Wait()
			if got := must(os.ReadFile(mounted)); !bytes.Equal(got, slices.Concat(b.Own, step.want)) {
				t.Errorf("after %s, got:\n%s", step.name, got)
			}
		}
		if failures.Load() != 1 {
			t.Errorf("got %d failures, want one for the empty file", failures.Load())
		}
	})
}

func TestAWrongPathIsRefusedAndLeftAlone(t *testing.T) {
	dir := t.TempDir()
	cluster, key := testpki.NewCA("cluster").Write(dir, "cluster")
	link := filepath.Join(dir, "link")
	must(0, os.Symlink(cluster, link))
	for path, want := range map[string]string{cluster: "the cluster's CA itself", key: "a private key", link: "a link"} {
		before := must(os.ReadFile(path))
		err := Bundle{Path: path, Own: testpki.NewCA("own").Cert, ClusterFile: cluster}.Write()
		if err == nil || !strings.Contains(err.Error(), want) || !bytes.Equal(before, must(os.ReadFile(path))) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
