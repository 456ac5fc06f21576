package nodeproxy

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/apilb/apilb/internal/nodeproxy/servingca"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

// readingRig is a proxy's folder and shared port.
type readingRig struct {
	Config
	t         *testing.T
	authority *servingca.Authority
	ports     clientPorts
}

func newReadingRig(t *testing.T) *readingRig {
	t.Helper()
	// As an emptyDir is.
	volume := t.TempDir()
	if err := os.Chmod(volume, 0o777); err != nil {
		t.Fatal(err)
	}
	r := &readingRig{t: t, Config: Config{ServingDir: filepath.Join(volume, "serving")}}
	r.CAFile, _ = testpki.NewCA("cluster").Write(t.TempDir(), "ca")
	r.ports.shared = r.listen("127.0.0.1:0")
	var err error
	if r.authority, err = r.Config.authority(); err != nil {
		t.Fatal(err)
	}
	return r
}

func (r *readingRig) listen(address string) net.Listener {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(func() { listener.Close() })
	return listener
}

// open returns the reading port, which may be nil, and what the folder records.
func (r *readingRig) open() (net.Listener, servingca.Addresses) {
	listener, err := r.readingPort(r.t.Context(), r.authority, r.ports)
	if err != nil {
		r.t.Fatal(err)
	}
	if listener != nil {
		r.t.Cleanup(func() { listener.Close() })
	}
	recorded, err := servingca.ReadAddresses(r.ServingDir)
	if err != nil || len(recorded) != 1 {
		r.t.Fatalf("the folder records %v, %v", recorded, err)
	}
	return listener, recorded[0]
}

func TestTheReadingAddressIsChosenOnceAndAvoidsAnotherProxys(t *testing.T) {
	one, two := newReadingRig(t), newReadingRig(t)
	// Then both start from the same port.
	two.ports = one.ports
	first, _ := one.open()
	second, chosen := two.open()
	if chosen.Reading != second.Addr().String() || chosen.Reading == first.Addr().String() {
		t.Fatalf("the first has %s, and the second %s and %+v", first.Addr(), second.Addr(), chosen)
	}
	if taken, recorded := two.open(); taken != nil || recorded != chosen {
		t.Errorf("with its address taken, got %v and %+v", taken, recorded)
	}
	first.Close()
	second.Close()
	if again, _ := two.open(); again == nil || again.Addr().String() != chosen.Reading {
		t.Errorf("after a restart, got %v, want %s", again, chosen.Reading)
	}
}

func TestSystemdMayHoldTheReadingPort(t *testing.T) {
	r := newReadingRig(t)
	r.ports.held = true
	if _, recorded := r.open(); !recorded.OnlyListenIsHeld {
		t.Errorf("with one socket, got %+v", recorded)
	}
	r.ports.reading = r.listen("127.0.0.1:0")
	if got, recorded := r.open(); got != r.ports.reading || recorded.OnlyListenIsHeld || recorded.Reading != got.Addr().String() {
		t.Errorf("with two, got %v and %+v", got, recorded)
	}
}

func TestAReadingAddressThatWasAskedForMustWork(t *testing.T) {
	r := newReadingRig(t)
	for address, want := range map[string]string{
		":17445": "only for loopback", "0.0.0.0:17445": "only for loopback", "localhost:17445": "such as 127.0.0.1", r.ports.shared.Addr().String(): "in use",
	} {
		r.ReadingListen = address
		if _, err := r.readingPort(t.Context(), r.authority, r.ports); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "--reading-listen") {
			t.Errorf("%s: got %v, want %q", address, err, want)
		}
	}
}

func TestTheTrustBundleMayNotReplaceTheProxysCA(t *testing.T) {
	r := newReadingRig(t)
	r.TrustBundle = filepath.Join(r.ServingDir, "ca.crt")
	if _, err := r.keepBundle(t.Context(), r.authority); err == nil || !strings.Contains(err.Error(), "name another file") {
		t.Errorf("got %v", err)
	}
}
