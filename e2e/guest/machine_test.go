package guest

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
)

// These are set in image/configure.sh.
const (
	hostIP, guestIP = "192.0.2.1", "192.0.2.100"
	nodeName        = "guest"
)

// machine is the guest.
type machine struct {
	qemu *cluster.Process
	// variables are set for each script.
	variables map[string]string
}

// kubernetesDir is the folder of one version's programs.
type kubernetesDir string

func newest() kubernetesDir { return kubernetesDir(filepath.Dir(programs.Path(programs.APIServer))) }

func oldest() kubernetesDir {
	return kubernetesDir(filepath.Dir(programs.Path(programs.PreviousAPIServer)))
}

func (k kubernetesDir) program(name string) string { return filepath.Join(string(k), name) }

func (k kubernetesDir) version(t *testing.T) string {
	return strings.TrimSpace(host(t, k.program("kubeadm"), "version", "-o", "short"))
}

// host runs a command outside the guest.
func host(t *testing.T, args ...string) string {
	t.Helper()
	return cluster.Command(t, args...).OK(t)
}

// boot starts a new guest, and does not wait for it. Nothing is installed yet. /opt/apilb has the package, the clone's deploy/, and programs
// for images in bin/. The previous release is in /opt/previous, and Kubernetes in /opt/$NEW and /opt/$OLD.
func boot(t *testing.T) *machine {
	m := &machine{variables: map[string]string{"NEW": newest().version(t), "OLD": oldest().version(t)}}
	dir, image := cluster.Dir(t), os.Getenv(imageVariable)
	opt := filepath.Join(dir, "opt")
	put := func(folder string, files ...string) {
		cluster.Must(t, os.MkdirAll(filepath.Join(opt, folder), 0o755))
		host(t, append([]string{"cp", "-rLt", filepath.Join(opt, folder)}, files...)...)
	}
	put(".", programs.Path(programs.Etcd), "image/containers.sh", "image/sandbox.sh")
	put(".", programs.Path(witnessProgram))
	put("previous", previousAPILB, filepath.Join(filepath.Dir(previousAPILB), string(programs.XDSServer)))
	put("apilb", filepath.Join(programs.Root(), "deploy"), os.Getenv(packageVariable))
	put("apilb/bin", programs.Path(programs.APILB), programs.Path(programs.APILBProxy), programs.Path(programs.XDSServer))
	for variable, k := range map[string]kubernetesDir{"NEW": newest(), "OLD": oldest()} {
		for _, name := range []string{"kubeadm", "kubelet", "kubectl", "kube-proxy", "kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
			put(m.variables[variable], k.program(name))
		}
	}
	host(t, "mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", opt, opt+".disk", "2G")
	cluster.Must(t, os.RemoveAll(opt))
	t.Cleanup(func() { _ = os.Remove(opt + ".disk") })

	host(t, "sh", "-ec", "ip tuntap add tap0 mode tap; ip address add "+hostIP+"/24 dev tap0; ip link set tap0 up")
	t.Cleanup(func() {
		cluster.Run(context.Background(), func(t cluster.T) { cluster.Command(t, "ip", "link", "delete", "tap0").OK(t) })
	})
	// Emulated vector instructions are slower than the plain ones, so the processor is an old one.
	processor := []string{"-accel", "tcg,thread=multi,tb-size=1024", "-cpu", "Westmere"}
	if regexp.MustCompile(`\b(vmx|svm)\b`).Match(cluster.Value(os.ReadFile("/proc/cpuinfo"))(t)) {
		processor = []string{"-accel", "kvm", "-accel", "tcg", "-cpu", "Westmere"}
	}
	m.qemu = cluster.Spawn(t, "console", append([]string{
		"qemu-system-x86_64", "-nodefaults", "-display", "none", "-serial", "stdio", "-smp", "2", "-m", "4G",
		"-kernel", filepath.Join(image, "kernel"), "-initrd", filepath.Join(image, "initrd"),
		"-append", "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 mitigations=off apparmor=0 audit=0 fsck.mode=skip cryptomgr.notests no_timer_check " +
			"selinux=0 systemd.default_timeout_start_sec=600",
		"-drive", "if=virtio,format=raw,snapshot=on,file=" + filepath.Join(image, "disk"),
		"-drive", "if=virtio,format=raw,readonly=on,file=" + opt + ".disk",
		"-netdev", "tap,id=net,ifname=tap0,script=no,downscript=no", "-device", "virtio-net-pci,netdev=net,romfile=", "-device", "virtio-rng-pci",
	}, processor...)...)
	t.Cleanup(func() {
		if t.Failed() {
			journal, _ := m.try("journalctl --no-pager -o short-precise; tail -n 100 /var/log/containers/*")
			_ = os.WriteFile(filepath.Join(dir, "journal.log"), []byte(journal), 0o600)
		}
	})
	return m
}

// try runs a script as root, and returns all that it printed.
func (m *machine) try(script string) (string, error) {
	conn, err := net.DialTimeout("tcp", guestIP+":2222", 5*time.Second)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	for name, value := range m.variables {
		fmt.Fprintf(conn, "%s='%s'\n", name, value)
	}
	fmt.Fprintf(conn, ". /opt/containers.sh; export KUBECONFIG=/etc/kubernetes/admin.conf; test -e $KUBECONFIG || unset KUBECONFIG\n%s\n", script)
	_ = conn.(*net.TCPConn).CloseWrite()
	text, err := io.ReadAll(conn)
	out, succeeded := strings.CutSuffix(string(text), "\nexit 0")
	if err == nil && !succeeded {
		err = fmt.Errorf("%s\nfailed:\n%s", script, out)
	}
	return out, err
}

// run is try for a script that must succeed.
func (m *machine) run(t *testing.T, script string) string {
	t.Helper()
	start := time.Now()
	out, err := m.try(script)
	cluster.Must(t, err)
	t.Logf("%s, after %s:\n%s", strings.TrimSpace(script), time.Since(start).Round(time.Second), out[max(0, len(out)-2000):])
	return out
}

// await repeats a script until it succeeds.
func (m *machine) await(t *testing.T, script string) (out string) {
	t.Helper()
	eventually(t, "a script succeeds", func() (err error) {
		if !m.qemu.Running() {
			t.Fatalf("QEMU ended:\n%s", m.qemu.Log())
		}
		if out, err = m.try(script); err != nil {
			// Each try takes the guest's time from what is awaited.
			cluster.Sleep(t, 2*time.Second)
		}
		return err
	})
	return out
}

// awaitBoot also installs apilb's package, which starts nothing.
func (m *machine) awaitBoot(t *testing.T) {
	t.Helper()
	m.await(t, "systemctl is-active containerd")
	m.run(t, "dpkg --force-unsafe-io --install /opt/apilb/apilb_*.deb")
}

func (m *machine) reboot(t *testing.T) {
	t.Helper()
	const id = "cat /proc/sys/kernel/random/boot_id"
	before := strings.TrimSpace(m.run(t, id))
	// As after a loss of power. An orderly shutdown would wait 90 s for containers that ignore SIGTERM.
	m.run(t, "sync; systemd-run --on-active=1 --timer-property=AccuracySec=1ms systemctl reboot --force --force")
	m.await(t, "test $("+id+") != "+before)
}

var codeBlock = regexp.MustCompile("(?ms)^```sh\n(.*?)^```")

// guideBlocks returns the blocks of commands under a heading of docs/kubeadm.md.
func guideBlocks(t *testing.T, heading string) (blocks []string) {
	t.Helper()
	_, section, _ := strings.Cut(string(cluster.Value(os.ReadFile(filepath.Join(programs.Root(), "docs/kubeadm.md")))(t)), "# "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n##")
	for _, block := range codeBlock.FindAllStringSubmatch(section, -1) {
		blocks = append(blocks, block[1])
	}
	if len(blocks) == 0 {
		t.Fatalf("docs/kubeadm.md has no commands under %q", heading)
	}
	return blocks
}

// guide returns them as one script.
func guide(t *testing.T, heading string) string {
	t.Helper()
	return strings.Join(guideBlocks(t, heading), "")
}

// step runs a subtest that the later ones depend on.
func step(t *testing.T, name string, body func(*testing.T)) {
	t.Helper()
	if !t.Run(name, body) {
		t.FailNow()
	}
}
