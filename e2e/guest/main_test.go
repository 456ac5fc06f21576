// Package guest tests apilb on a real node: a Debian guest in QEMU, with systemd, containerd, a kubelet and kubeadm.
// Its network leads only to this process's own namespace. Run it with make test-guest.
package guest

import (
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/sandbox"
)

const (
	// imageVariable names the folder that image/build.sh has filled, and packageVariable apilb's Debian package.
	imageVariable, packageVariable = "APILB_E2E_GUEST", "APILB_E2E_PACKAGE"
	// Only the guest runs witnessProgram. Its path comes from APILB_E2E_WITNESS.
	witnessProgram programs.Name = "witness"
	// previousRelease is the one from which nodes are upgraded.
	previousRelease = "4076759"
)

// previousAPILB is the path of that release's apilb. Its xds-server is beside it.
var previousAPILB string

func TestMain(m *testing.M) {
	klog.SetLogger(logr.Discard())
	if err := prepare(); err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
	os.Exit(m.Run())
}

func prepare() (err error) {
	if os.Getenv(imageVariable) == "" || os.Getenv(packageVariable) == "" || programs.Path(witnessProgram) == "" {
		return errors.New(imageVariable + ", " + packageVariable + " or APILB_E2E_WITNESS is not set: run make test-guest")
	}
	// Later kubelets need a newer containerd than Debian 12 has.
	if err := os.Setenv("APILB_KUBERNETES_VERSION", programs.NewestPackagedKubernetes); err != nil {
		return err
	}
	if err := programs.Require(programs.APIServer, programs.PreviousAPIServer, programs.Etcd, programs.HAProxy, programs.XDSServer, programs.APILB, programs.APILBProxy); err != nil {
		return err
	}
	if previousAPILB, err = programs.OfRelease(previousRelease, programs.APILB); err != nil {
		return err
	}
	return sandbox.Enter()
}

// patience bounds each wait. An emulated guest is some twenty times slower than its host.
const patience = 10 * time.Minute

func eventually(t *testing.T, what string, check func() error) {
	t.Helper()
	within(t, patience/2, what, check)
}

func within(t *testing.T, limit time.Duration, what string, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(limit); ; cluster.Sleep(t, time.Second) {
		if err := check(); err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatalf("waiting until %s: %v", what, err)
		}
	}
}
