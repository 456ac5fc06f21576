package address

import (
	"strings"
	"testing"
)

var servers = map[string]string{
	" HTTPS://A.Example:6443/ ": "https://a.example:6443", "a.example": "https://a.example:443", "10.0.0.1:6443": "https://10.0.0.1:6443",
	"[FD00:0::1]:6443": "https://[fd00::1]:6443", "http://a/k8s/": "http://a:80/k8s",
	"": "", "6443": "", "ftp://a": "", "a:0": "", "a:99999": "", "fd00::1:6443": "", "https://a?x=1": "", "a b": "", "https://user:secret@a": "",
}

func TestParseServer(t *testing.T) {
	for text, want := range servers {
		got, err := ParseServer(text)
		if (err != nil) != (want == "") || err == nil && got.String() != want || err != nil && strings.Contains(err.Error(), "secret") {
			t.Errorf("%q: got %s, %v; want %q", text, got, err, want)
		}
	}
}

func FuzzParseServer(f *testing.F) {
	for text := range servers {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if s, err := ParseServer(text); err == nil {
			if again, err := HostPort(s.HostPort); again != s.HostPort || err != nil {
				t.Errorf("%q gave %q, which came back as %q, %v", text, s.HostPort, again, err)
			}
		}
	})
}

func TestMap(t *testing.T) {
	m, err := NewMap(map[string]string{"10.0.0.1": "[FD00::1]", "10.0.0.1:1": "Bastion:2"})
	if got := m.Apply("10.0.0.1:6443") + " " + m.Apply("10.0.0.1:1") + " " + m.Apply("10.0.0.2:1"); err != nil || got != "[fd00::1]:6443 bastion:2 10.0.0.2:1" {
		t.Errorf("got %s, %v", got, err)
	}
}
