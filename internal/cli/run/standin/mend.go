package standin

import (
	"errors"
	"fmt"
	"os"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/internal/files/textfile"
)

// Mend is for a command that wrote the stand-in's entries over the user's own, as tools that merge kubeconfigs do. It puts
// back what they stood in for, from the kubeconfig as it was before, and returns the files. The path is as for Save.
func (f *File) Mend(path string, original clientcmdapi.Config) (mended []string, err error) {
	standIn, err := clientcmd.Load(f.written)
	if err != nil {
		return nil, err
	}
	for _, path := range append(clientcmd.NewDefaultClientConfigLoadingRules().Precedence, path, clientcmd.RecommendedHomeFile) {
		if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
			continue
		}
		config, loadErr := clientcmd.LoadFromFile(path)
		// A token is the proof. A real cluster may be on a loopback port too.
		if loadErr != nil || len(copies(standIn.AuthInfos, config.AuthInfos, tokenOf)) == 0 {
			continue
		}
		restore(config.AuthInfos, standIn.AuthInfos, original.AuthInfos, tokenOf)
		restore(config.Clusters, standIn.Clusters, original.Clusters, serverOf)
		dropNobody(config)
		text, writeErr := clientcmd.Write(*config)
		if writeErr == nil {
			writeErr = textfile.Replace(path, text)
		}
		if writeErr != nil {
			err = errors.Join(err, fmt.Errorf("it copied the stand-in to %s, which cannot be mended: %w", path, writeErr))
		} else {
			mended = append(mended, path)
		}
	}
	return mended, err
}

func restore[T any](entries, standIn, originals map[string]*T, mark func(*T) string) {
	for name, source := range copies(standIn, entries, mark) {
		entries[name] = originals[source]
		if entries[name] == nil {
			delete(entries, name)
		}
	}
}
