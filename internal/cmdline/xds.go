package cmdline

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/xds/bootstrap"
)

const defaultXDSServer = "127.0.0.1:18000"

// XDS is the flags that say how to reach xds-server.
type XDS struct {
	// Bootstrap is the path of a file that replaces the other flags.
	Bootstrap string
	servers   []string
	creds     bootstrap.Server
}

// AddFlags adds --xds-server and the others that start with --xds.
func (f *XDS) AddFlags(flags *pflag.FlagSet) {
	address.ListVar(flags, &f.servers, "xds-server", "Host and port of an xds-server. May be repeated. Defaults to "+defaultXDSServer+".")
	flags.StringVar(&f.Bootstrap, "xds-bootstrap", "", "An xDS bootstrap file, in place of the other --xds flags. Defaults to the kubeconfig's xdsBootstrap, where one is read, then $"+bootstrap.Env+".")
	flags.StringVar(&f.creds.Files.CA, "xds-ca-file", "", "CA of xds-server's certificate. Turns on TLS.")
	flags.StringVar(&f.creds.Files.Cert, "xds-cert-file", "", "Client certificate for xds-server.")
	flags.StringVar(&f.creds.Files.Key, "xds-key-file", "", "Key of the client certificate.")
	flags.StringVar(&f.creds.TokenFile, "xds-token-file", "", "File with a ServiceAccount token for xds-server.")
	flags.StringVar(&f.creds.ServerName, "xds-server-name", "", "Name that every replica's certificate has. Defaults to the host of --xds-server.")
}

// Flagged reports whether any of the flags was given.
func (f *XDS) Flagged() bool {
	return len(f.servers) > 0 || f.Bootstrap != "" || f.creds != (bootstrap.Server{})
}

// Given reports whether the user said where xds-server is.
func (f *XDS) Given() bool {
	return len(f.servers) > 0 || f.Bootstrap != "" || os.Getenv(bootstrap.Env) != ""
}

// Describe returns the flags as a bootstrap, whose files need not exist on this machine.
func (f *XDS) Describe() (bootstrap.Config, error) {
	creds := f.creds
	creds.TLS = creds != bootstrap.Server{}
	if len(f.servers) > 0 || creds.TLS {
		if f.Bootstrap != "" {
			return bootstrap.Config{}, errors.New("--xds-bootstrap replaces the other --xds flags: give one or the others")
		}
	} else if path := cmp.Or(f.Bootstrap, os.Getenv(bootstrap.Env)); path != "" {
		return bootstrap.Load(path)
	}
	if (creds.Files.Cert == "") != (creds.Files.Key == "") {
		return bootstrap.Config{}, errors.New("--xds-cert-file and --xds-key-file must be given together")
	}
	for _, path := range []*string{&creds.Files.CA, &creds.Files.Cert, &creds.Files.Key, &creds.TokenFile} {
		*path = Absolute(*path)
	}
	servers := f.servers
	if len(servers) == 0 {
		servers = []string{defaultXDSServer}
	}
	var config bootstrap.Config
	for _, text := range servers {
		var err error
		if creds.Address, err = bootstrap.ParseAddress(text); err != nil {
			return config, fmt.Errorf("--xds-server: %w", err)
		}
		config.Servers = append(config.Servers, creds)
	}
	return config, nil
}

// Config is Describe for a command that will itself connect.
func (f *XDS) Config() (bootstrap.Config, error) {
	config, err := f.Describe()
	if err == nil {
		if err = config.Servers[0].CheckFiles(); err != nil {
			err = fmt.Errorf("the credentials for xds-server: %w", err)
		}
	}
	return config, err
}

// Absolute keeps a path right when it is written into a config that is read elsewhere.
func Absolute(path string) string {
	if abs, err := filepath.Abs(path); err == nil && path != "" {
		return abs
	}
	return path
}
