package standin

import (
	"bytes"
	"cmp"
	"errors"
	"io/fs"
	"maps"
	"os"
	"reflect"
	"strings"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// Save makes the changes that the command made to the stand-in in the user's own files, as kubectl config
// would have. What others have changed there meanwhile stays. The path is empty for kubectl's default files.
func (f *File) Save(path string) error {
	text, err := os.ReadFile(f.Path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && bytes.Equal(text, f.written) {
		return nil
	}
	before, beforeErr := clientcmd.Load(f.written)
	after, afterErr := clientcmd.LoadFromFile(f.Path)
	files := clientcmd.NewDefaultPathOptions()
	files.LoadingRules.ExplicitPath = path
	users, usersErr := files.GetStartingConfig()
	if err := errors.Join(beforeErr, afterErr, usersErr); err != nil {
		return err
	}
	if len(before.Clusters) > 0 && len(copies(before.Clusters, after.Clusters, serverOf))+len(copies(before.AuthInfos, after.AuthInfos, tokenOf)) == 0 {
		// Plain kubectl would have lost one file by that. The stand-in is for all the user's files.
		return errors.New("it emptied or replaced the whole file")
	}
	// kubectl writes paths relative to the file that it edits.
	if err := clientcmd.ResolveLocalPaths(after); err != nil {
		return err
	}

	if before.CurrentContext != after.CurrentContext {
		users.CurrentContext = after.CurrentContext
	}
	patch(&users.Preferences, &before.Preferences, &after.Preferences)
	carry(users.Clusters, before.Clusters, after.Clusters, serverOf)
	carry(users.AuthInfos, before.AuthInfos, after.AuthInfos, tokenOf)
	carry(users.Contexts, before.Contexts, after.Contexts, func(*clientcmdapi.Context) string { return "" })
	dropNobody(users)
	return clientcmd.ModifyConfig(files, *users, false)
}

func dropNobody(config *clientcmdapi.Config) {
	for _, entry := range config.Contexts {
		if entry.AuthInfo == nobody {
			entry.AuthInfo = ""
		}
	}
}

// These mark the stand-in's entries, whatever they come to be called.
func serverOf(c *clientcmdapi.Cluster) string { return c.Server }
func tokenOf(u *clientcmdapi.AuthInfo) string { return u.Token }

// copies maps the name of each entry that has the mark of one in the stand-in to that one's name.
func copies[T any](standIn, entries map[string]*T, mark func(*T) string) map[string]string {
	marked, sources := map[string]string{}, map[string]string{}
	for name, entry := range standIn {
		marked[mark(entry)] = name
	}
	for name, entry := range entries {
		if source, found := marked[mark(entry)]; found && mark(entry) != "" {
			sources[name] = source
		}
	}
	return sources
}

// carry does to the user's entries what turned before into after. An entry that has another's
// mark was renamed or copied from it, and so gets what that one stood in for.
func carry[T any](users, before, after map[string]*T, mark func(*T) string) {
	sources, originals := copies(before, after, mark), maps.Clone(users)
	for name := range before {
		if after[name] == nil {
			delete(users, name)
		}
	}
	for name, entry := range after {
		source := cmp.Or(sources[name], name)
		switch {
		case before[source] == nil:
			users[name] = new(T)
			patch(users[name], new(T), entry)
		case originals[source] != nil:
			users[name] = new(*originals[source])
			patch(users[name], before[source], entry)
		}
	}
}

// patch sets the fields of into that differ between before and after, which are structs.
func patch[T any](into, before, after *T) {
	target := reflect.ValueOf(into).Elem()
	for _, field := range reflect.VisibleFields(target.Type()) {
		was, is := reflect.ValueOf(before).Elem().FieldByIndex(field.Index), reflect.ValueOf(after).Elem().FieldByIndex(field.Index)
		if field.Name == "LocationOfOrigin" || reflect.DeepEqual(was.Interface(), is.Interface()) {
			continue
		}
		own := target.FieldByIndex(field.Index)
		if field.Type.Kind() == reflect.Map && was.Len() == 0 {
			// The command could not see the keys that the user has, such as the apilb extension, and so did not remove them.
			merged := reflect.MakeMap(field.Type)
			for _, from := range []reflect.Value{own, is} {
				for key, value := range from.Seq2() {
					merged.SetMapIndex(key, value)
				}
			}
			is = merged
		}
		own.Set(is)
		for _, name := range excludedBy(field.Name) {
			if other := target.FieldByName(name); other.IsValid() && !is.IsZero() {
				other.SetZero()
			}
		}
	}
}

// excludedBy returns the fields that a kubeconfig may not have beside one, and which the command could not see to clear them.
func excludedBy(field string) []string {
	base := strings.TrimSuffix(field, "Data")
	other := base
	if field == base {
		other += "Data"
	}
	switch base {
	case "CertificateAuthority":
		return []string{other, "InsecureSkipTLSVerify"}
	case "InsecureSkipTLSVerify":
		return []string{"CertificateAuthority", "CertificateAuthorityData"}
	case "Token":
		return []string{"TokenFile", "Username", "Password"}
	case "Exec":
		return []string{"AuthProvider"}
	}
	return []string{other}
}
