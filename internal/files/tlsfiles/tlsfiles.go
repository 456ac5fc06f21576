// Package tlsfiles builds TLS configs from PEM files.
package tlsfiles

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/apilb/apilb/internal/files/textfile"
)

const (
	maxFile = 1 << 20
	// reloadEvery is the most often that a server reads its files again.
	reloadEvery = time.Second
)

// Files names one end's files. Each may be empty.
type Files struct {
	// CA verifies the other end.
	CA string
	// Cert and Key are this end's own.
	Cert, Key string
}

// Pool reads a bundle of CA certificates.
func Pool(path string) (*x509.CertPool, error) {
	text, err := textfile.Read(path, maxFile)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("%s holds no PEM certificate", path)
	}
	return pool, nil
}

func (f Files) load() (config *tls.Config, cas *x509.CertPool, err error) {
	config = &tls.Config{MinVersion: tls.VersionTLS12}
	if f.CA != "" {
		if cas, err = Pool(f.CA); err != nil {
			return nil, nil, err
		}
	}
	if (f.Cert == "") != (f.Key == "") {
		return nil, nil, errors.New("a certificate and its private key must be given together")
	}
	if f.Cert == "" {
		return config, cas, nil
	}
	cert, certErr := textfile.Read(f.Cert, maxFile)
	key, keyErr := textfile.Read(f.Key, maxFile)
	if err := errors.Join(certErr, keyErr); err != nil {
		return nil, nil, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return nil, nil, fmt.Errorf("%s and %s: %w", f.Cert, f.Key, err)
	}
	config.Certificates = []tls.Certificate{pair}
	return config, cas, nil
}

// Client reads the files now. With no CA, it uses the system's.
func (f Files) Client(serverName string) (*tls.Config, error) {
	config, cas, err := f.load()
	if err == nil {
		config.RootCAs, config.ServerName = cas, serverName
	}
	return config, err
}

// Server returns a config that follows changes to the files. While they cannot
// be read it keeps the last good ones, and calls onError. A client certificate
// is verified if given, and it is for the caller to require one.
func (f Files) Server(protocols []string, onError func(error)) (*tls.Config, error) {
	load := func() (*tls.Config, error) {
		config, cas, err := f.load()
		if err != nil {
			return nil, err
		}
		config.NextProtos = protocols
		if cas != nil {
			config.ClientCAs, config.ClientAuth = cas, tls.VerifyClientCertIfGiven
		}
		return config, nil
	}
	current, err := load()
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	loaded := time.Now()
	return &tls.Config{MinVersion: tls.VersionTLS12, GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(loaded) >= reloadEvery {
			loaded = time.Now()
			if next, err := load(); err != nil {
				onError(err)
			} else {
				current = next
			}
		}
		return current, nil
	}}, nil
}
