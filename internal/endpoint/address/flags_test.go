package address

import (
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func TestFlags(t *testing.T) {
	// A want that starts with "!" is part of the error.
	for line, want := range map[string]string{
		"listen=LOCALHOST:18000": "localhost:18000", "listen=18000": "127.0.0.1:18000", "listen= :18000/ ": ":18000",
		"listen=[FD00:0::1]:018000,": "[fd00::1]:18000", "listen=[fe80::1%eth0]:1": "[fe80::1%eth0]:1", "listen=": "",
		"listen=127.0.0.1:0": "127.0.0.1:0", "listen=127.0.0.1:": "127.0.0.1:0", "listen=0.0.0.0:https": "0.0.0.0:443",
		"listen=0": "!any free one", "listen=70000": "!not HOST:PORT", "listen=:70000": "!needs a port", "listen=localhost": "!not HOST:PORT",
		"listen=http://localhost:1": "!leave out the scheme", "listen=a b:1": "!not an IP address",

		"dial=127.0.0.1:18000/": "127.0.0.1:18000", "dial= XDS.Example : 18000, ": "xds.example:18000", "dial=18000": "127.0.0.1:18000",
		"dial=:18000": "!not an IP address", "dial=a:0": "!needs a port", "dial=a:1/b": "!needs a port", "dial=a:1,b:1": "!not HOST:PORT",

		"list=a:1, b:1,": "a:1,b:1", "list=a:1|list=b:1": "a:1,b:1", "list=a:1\r\nb:1\n": "a:1,b:1", "list=,": "",
		`list="a:1 node=x", b:1`: "a:1 node=x,b:1", `list=a"`: "!quote",

		"map=A=B,": "a=b", "map=a:1 = b:2/, c=d": "a:1=b:2,c=d", "map=a=b|map=A=c": "a=c", "map=a=b,a=b": "a=b", `map="a=b"`: "a=b",
		"map=a=b,A=c": "!both b and c", "map=a": "!ADVERTISED=REACHABLE", "map=a:6443=7443": "!a port alone",
	} {
		var one string
		var entries map[string]string
		items := []string{"default"}
		flags := pflag.NewFlagSet("", pflag.ContinueOnError)
		ListenVar(flags, &one, "listen", "default", "")
		DialVar(flags, &one, "dial", "default", "")
		ListVar(flags, &items, "list", "")
		MapVar(flags, &entries, "map", "")
		var err error
		for arg := range strings.SplitSeq(line, "|") {
			name, value, _ := strings.Cut(arg, "=")
			err = flags.Set(name, value)
		}
		name, _, _ := strings.Cut(line, "=")
		got := flags.Lookup(name).Value.String()
		if part, refused := strings.CutPrefix(want, "!"); refused != (err != nil) || refused && !strings.Contains(err.Error(), part) || !refused && got != want {
			t.Errorf("--%s: got %q, %v; want %q", line, got, err, want)
		}
	}
}

func TestWithPort(t *testing.T) {
	for text, want := range map[string]string{"A/": "a:7", "a:1": "a:1", "FD00::1": "[fd00::1]:7", "18000": ""} {
		if got, err := WithPort(text, 7); got != want || (err != nil) != (want == "") {
			t.Errorf("%q: got %q, %v; want %q", text, got, err, want)
		}
	}
}

func TestAStrayCommaNamesNoServer(t *testing.T) {
	if got, err := ParseAlternates(Server{}, []string{"a:1,", " ", ""}); err != nil || len(got) != 1 || got[0].HostPort != "a:1" {
		t.Errorf("got %v, %v", got, err)
	}
}
