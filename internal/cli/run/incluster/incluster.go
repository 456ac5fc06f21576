// Package incluster leads a command's in-cluster config to the gateway of apilb run.
//
// Two variables name the server, but the CA's path is fixed, and read-only in a pod. So the command gets a
// mount namespace of its own, in which the ServiceAccount's folder has a ca.crt that verifies the gateway too.
package incluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/apilb/apilb/internal/files/trustbundle"
)

const (
	// TokenFile is the ServiceAccount's token.
	TokenFile = accountDir + "/token"
	// HostVariable names the server.
	HostVariable = "KUBERNETES_SERVICE_HOST"

	portVariable = "KUBERNETES_SERVICE_PORT"
	accountDir   = "/var/run/secrets/kubernetes.io/serviceaccount"
	caName       = "ca.crt"
	// In the command's namespace, the pod's folder is mounted on originalName, and viewName takes its place.
	originalName, viewName = "original", "view"
)

// Available reports whether a program could load in-cluster config here.
func Available() bool {
	_, err := os.Stat(TokenFile)
	return err == nil && os.Getenv(HostVariable) != "" && os.Getenv(portVariable) != ""
}

// Hide makes in-cluster config fail for a command, which most take as the sign to read $KUBECONFIG.
func Hide(cmd *exec.Cmd) {
	cmd.Env = slices.DeleteFunc(cmd.Env, func(entry string) bool {
		return strings.HasPrefix(entry, HostVariable+"=") || strings.HasPrefix(entry, portVariable+"=")
	})
}

// View is the ServiceAccount's folder as a command is to see it, until Close.
type View struct {
	dir       string
	stop      context.CancelFunc
	following sync.WaitGroup
}

// NewView makes one whose ca.crt also has a CA, which is PEM. It fails where this process may not mount.
// failed is told if ca.crt cannot follow a change of the cluster's.
func NewView(ctx context.Context, ca []byte, failed func(error)) (*View, error) {
	dir, err := os.MkdirTemp("", "apilb-run-pod-")
	if err != nil {
		return nil, err
	}
	v := &View{dir: dir}
	ctx, v.stop = context.WithCancel(ctx)
	bundle := trustbundle.Bundle{Path: filepath.Join(dir, viewName, caName), Own: ca, ClusterFile: filepath.Join(accountDir, caName)}
	if err = v.fill(bundle); err == nil {
		err = v.try(ctx)
	}
	if err != nil {
		v.Close()
		return nil, err
	}
	v.following.Go(func() { bundle.Follow(ctx, failed) })
	return v, nil
}

// fill links to the pod's own files, so that the command sees each new token. A mount on ca.crt alone
// would be simpler, but it would vanish at the first, when the kubelet replaces every file.
func (v *View) fill(bundle trustbundle.Bundle) error {
	original, view := filepath.Join(v.dir, originalName), filepath.Join(v.dir, viewName)
	for _, dir := range []string{v.dir, original, view} {
		//nolint:gosec // The command may change its user. The pod's own modes still guard the token.
		if err := errors.Join(os.MkdirAll(dir, 0o755), os.Chmod(dir, 0o755)); err != nil {
			return err
		}
	}
	entries, err := os.ReadDir(accountDir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); name != caName && !strings.HasPrefix(name, "..") {
			if err := os.Symlink(filepath.Join(original, name), filepath.Join(view, name)); err != nil {
				return err
			}
		}
	}
	return bundle.Write()
}

// try mounts with no command, since a failure would later look like the command's own.
func (v *View) try(ctx context.Context) error {
	cmd := exec.CommandContext(ctx, self)
	cmd.Args, cmd.SysProcAttr = []string{HelperName, v.dir}, rightToMount()
	out, err := cmd.CombinedOutput()
	if len(out) > 0 && err != nil {
		return errors.New(strings.TrimSpace(string(out)))
	} else if err != nil {
		return fmt.Errorf("making a user namespace: %w", err)
	}
	return nil
}

// Redirect changes a command so that it has the view, and its in-cluster config leads to an address.
func (v *View) Redirect(cmd *exec.Cmd, hostPort string) {
	host, port, _ := net.SplitHostPort(hostPort)
	cmd.Env = append(cmd.Env, HostVariable+"="+host, portVariable+"="+port)
	cmd.Path, cmd.Args, cmd.SysProcAttr = self, append([]string{HelperName, v.dir, cmd.Path}, cmd.Args...), rightToMount()
}

// Close removes the view.
func (v *View) Close() {
	v.stop()
	v.following.Wait()
	// Not RemoveAll, which must never reach the pod's own files through a mount.
	_ = os.Remove(filepath.Join(v.dir, originalName))
	_ = os.RemoveAll(filepath.Join(v.dir, viewName))
	_ = os.Remove(v.dir)
}
