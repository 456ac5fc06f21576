package identity

import (
	"crypto/tls"
	"errors"
	"fmt"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/internal/files/textfile"
)

const maxFile = 1 << 20

// load returns the client certificate of a kubeconfig's current context. It takes no token, and runs no plugin.
func load(path string) (*tls.Certificate, error) {
	text, err := textfile.Read(path, maxFile)
	if err != nil {
		return nil, err
	}
	config, err := clientcmd.Load(text)
	if err != nil {
		// The parser's own error may quote the file.
		return nil, errors.New("it is not a kubeconfig: see what kubectl config view says of it")
	}
	context := config.Contexts[config.CurrentContext]
	if context == nil || config.AuthInfos[context.AuthInfo] == nil {
		return nil, errors.New("it has no current-context with a user")
	}
	user := config.AuthInfos[context.AuthInfo]
	read := func(what string, data []byte, file string) ([]byte, error) {
		switch {
		case len(data) > 0:
			return textfile.Clean(data)
		case file == "":
			return nil, fmt.Errorf("user %q has no %s; a caller with a token needs no --identity", context.AuthInfo, what)
		}
		return textfile.Read(textfile.Beside(path, file), maxFile)
	}
	cert, err := read("client-certificate", user.ClientCertificateData, user.ClientCertificate)
	if err != nil {
		return nil, err
	}
	key, err := read("client-key", user.ClientKeyData, user.ClientKey)
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return nil, fmt.Errorf("user %q: %w", context.AuthInfo, err)
	}
	return &pair, nil
}
