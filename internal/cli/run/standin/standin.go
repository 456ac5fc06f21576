// Package standin is the kubeconfig that apilb run gives a command: the user's own
// contexts, with every cluster and user replaced by a way to the gateway.
package standin

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/internal/cli/run/lend"
)

// nobody is the user of a context that has none, which still needs a token for the gateway.
const nobody = "apilb-run-nobody"

// File is a stand-in in a private folder, until Remove. It is a single file, so that any program can be given it.
type File struct {
	Path string

	dir     string
	written []byte
}

// Write makes the stand-in for a kubeconfig, and has the gateway serve its clusters.
func Write(ctx context.Context, original clientcmdapi.Config, g *lend.Gateway) (*File, error) {
	dir, err := os.MkdirTemp("", "apilb-run-")
	if err != nil {
		return nil, err
	}
	f := &File{Path: filepath.Join(dir, "kubeconfig"), dir: dir}
	config := clientcmdapi.NewConfig()
	config.CurrentContext, config.Preferences, config.Extensions = original.CurrentContext, original.Preferences, original.Extensions
	// An entry that names a file which cannot be read keeps that name. The command then refuses the
	// entry as it would without apilb run, and says why, where an answer's cause would be buried.
	for name, user := range original.AuthInfos {
		config.AuthInfos[name] = &clientcmdapi.AuthInfo{Token: g.Token(name)}
		if unreadable(user.ClientCertificate) || unreadable(user.ClientKey) {
			config.AuthInfos[name].ClientCertificate = cmp.Or(user.ClientCertificate, user.ClientKey)
			config.AuthInfos[name].ClientKey = cmp.Or(user.ClientKey, user.ClientCertificate)
		}
	}
	for name, entry := range original.Contexts {
		entry = entry.DeepCopy()
		if original.AuthInfos[entry.AuthInfo] == nil {
			token := g.Token(entry.AuthInfo)
			entry.AuthInfo = cmp.Or(entry.AuthInfo, nobody)
			config.AuthInfos[entry.AuthInfo] = &clientcmdapi.AuthInfo{Token: token}
		}
		config.Contexts[name] = entry
	}
	for name, cluster := range original.Clusters {
		url, err := g.Listen(ctx, name)
		if err != nil {
			f.Remove()
			return nil, err
		}
		config.Clusters[name] = &clientcmdapi.Cluster{Server: url, CertificateAuthorityData: g.CA}
		if unreadable(cluster.CertificateAuthority) {
			config.Clusters[name] = &clientcmdapi.Cluster{Server: url, CertificateAuthority: cluster.CertificateAuthority}
		}
		// kubectl files what it has discovered by host and port, and this port is used once. Without the link it is only slower.
		link := discoveryCache(f.cacheDir(), url)
		_ = os.MkdirAll(filepath.Dir(link), 0o700)
		_ = os.Symlink(discoveryCache(usersCacheDir(), cluster.Server), link)
	}
	if f.written, err = clientcmd.Write(*config); err == nil {
		err = os.WriteFile(f.Path, f.written, 0o600)
	}
	if err != nil {
		f.Remove()
		return nil, err
	}
	return f, nil
}

func unreadable(path string) bool {
	// Opening a pipe would wait for its writer.
	if info, err := os.Stat(path); path == "" || err == nil && !info.Mode().IsRegular() {
		return false
	}
	file, err := os.Open(path) //nolint:gosec // The user's own kubeconfig names it.
	if err == nil {
		file.Close()
	}
	return err != nil
}

// Env returns the variables that lead a command to the file.
func (f *File) Env() []string {
	return []string{clientcmd.RecommendedConfigPathEnvVar + "=" + f.Path, cacheEnv + "=" + f.cacheDir()}
}

// Remove deletes the file and its folder.
func (f *File) Remove() { _ = os.RemoveAll(f.dir) }

const cacheEnv = "KUBECACHEDIR"

func (f *File) cacheDir() string { return filepath.Join(f.dir, "cache") }

func usersCacheDir() string {
	dir, _ := filepath.Abs(cmp.Or(os.Getenv(cacheEnv), filepath.Join(clientcmd.RecommendedConfigDir, "cache")))
	return dir
}

// KeepCache makes the folder in which a command's discovery of a server is kept, for the next command and for plain kubectl.
func KeepCache(server string) { _ = os.MkdirAll(discoveryCache(usersCacheDir(), server), 0o750) }

var notInFileNames = regexp.MustCompile(`[^(\w/.)]`)

// discoveryCache names a server's folder as k8s.io/cli-runtime does.
func discoveryCache(cacheDir, server string) string {
	host := strings.TrimPrefix(strings.TrimPrefix(server, "https://"), "http://")
	return filepath.Join(cacheDir, "discovery", notInFileNames.ReplaceAllString(host, "_"))
}
