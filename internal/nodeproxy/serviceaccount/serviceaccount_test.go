package serviceaccount

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"
)

// project writes a folder as the kubelet does: each name is a link through ..data, which it swaps.
func project(t *testing.T, dir, token string) {
	t.Helper()
	version := filepath.Join(dir, ".."+token)
	err := os.Mkdir(version, 0o700)
	for name, text := range map[string]string{"token": token, "namespace": "shop", "ca.crt": "the cluster's"} {
		err = errors.Join(err, os.WriteFile(filepath.Join(version, name), []byte(text), 0o600))
		_ = os.Symlink("..data/"+name, filepath.Join(dir, name))
	}
	if err := errors.Join(err, os.Symlink(version, dir+"/..next"), os.Rename(dir+"/..next", dir+"/..data")); err != nil {
		t.Fatal(err)
	}
}

func TestTheCopyFollowsARotation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := Mirror{From: t.TempDir(), To: t.TempDir()}
		holds := func(token string) {
			t.Helper()
			text, _ := os.ReadFile(m.To + "/token")
			entries, _ := os.ReadDir(m.To)
			if info, err := os.Stat(m.To + "/token"); err != nil || string(text) != token || info.Mode() != 0o644 || len(entries) != 2 {
				t.Errorf("the token is %q (%v, %v) among %v, want %q beside the namespace alone", text, info, err, entries, token)
			}
		}
		project(t, m.From, "first")
		if err := m.Copy(); err != nil {
			t.Fatal(err)
		}
		holds("first")

		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go m.Follow(ctx, func(err error) { t.Error(err) })
		synctest.Wait()
		project(t, m.From, "second")
		time.Sleep(period)
		synctest.Wait()
		holds("second")
	})
}

func TestAPodWithNoTokenGetsNone(t *testing.T) {
	m := Mirror{From: t.TempDir() + "/missing", To: t.TempDir()}
	err := m.Copy()
	if entries, _ := os.ReadDir(m.To); err != nil || len(entries) > 0 {
		t.Errorf("got %v and %v", entries, err)
	}
}
