package servingca

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// testdata/version1 was made by the first release. Its key has never been used elsewhere.
func TestAFolderOfVersion1IsUpgradedAndItsKubeconfigsStayGood(t *testing.T) {
	dir := t.TempDir()
	must(0, os.CopyFS(dir, os.DirFS("testdata/version1")))
	must(0, os.Chmod(filepath.Join(dir, keyFile), 0o600))
	path := filepath.Join(dir, certFile)
	old, mode := must(ReadCA(path)), must(os.Stat(path)).Mode()
	before := must(Open(dir))
	if verify(old, must(before.Certificate(byAddress)).Leaf, "127.0.0.1") == nil {
		t.Fatal("the old CA is good for an address, so the test proves nothing")
	}

	a := must(Open(dir))
	must(0, a.Upgrade())
	upgraded := must(ReadCA(path))
	for _, name := range []string{Name, "127.0.0.1", "::1"} {
		if err := verify(upgraded, must(a.Certificate(byAddress)).Leaf, name); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
	if err := verify(old, must(a.Certificate(byName)).Leaf, Name); err != nil {
		t.Errorf("an old kubeconfig with the upgraded folder: %v", err)
	}
	if err := verify(upgraded, must(before.Certificate(byName)).Leaf, Name); err != nil {
		t.Errorf("the new CA with a proxy that started before the upgrade: %v", err)
	}

	must(0, must(Open(dir)).Upgrade())
	if !bytes.Equal(must(ReadCA(path)), upgraded) || !bytes.Equal(a.CA(), upgraded) || must(os.Stat(path)).Mode() != mode {
		t.Error("ca.crt changed again, or lost its mode")
	}
	if !bytes.Equal(must(ReadFirstCA(dir)), old) {
		t.Error("the first CA was not kept")
	}
}

func TestTheRecordOfAddresses(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, recordFile)
	if got := must(ReadAddresses(dir)); got != nil {
		t.Errorf("with no record, got %v", got)
	}
	first := Addresses{Listen: "127.0.0.1:7445", Reading: "127.0.0.1:17445", OnlyListenIsHeld: true}
	must(0, os.WriteFile(path, must(os.ReadFile("testdata/version2.json")), 0o600))
	moved := Addresses{Listen: "127.0.0.1:8445", Reading: "127.0.0.1:2"}
	must(0, SaveAddresses(dir, Addresses{Listen: moved.Listen, Reading: "127.0.0.1:1"}))
	must(0, SaveAddresses(dir, moved))
	if got := must(ReadAddresses(dir)); !slices.Equal(got, []Addresses{moved, first}) || must(os.Stat(path)).Mode() != 0o644 {
		t.Errorf("got %v", got)
	}
	for text, want := range map[string]string{`{"version": 3}`: "use a later release", `{"proxies": [`: "remove it"} {
		must(0, os.WriteFile(path, []byte(text), 0o600))
		if err := SaveAddresses(dir, first); err == nil || !strings.Contains(err.Error(), want) || string(must(os.ReadFile(path))) != text {
			t.Errorf("%s: got %v", text, err)
		}
	}
}
