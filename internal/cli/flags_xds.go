package cli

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

// xdsFlags say how to reach xds-server.
type xdsFlags struct {
	servers   []string
	bootstrap string
	creds     bootstrap.Server
}

func (f *xdsFlags) add(flags *pflag.FlagSet) {
	address.ListVar(flags, &f.servers, "xds-server", "Host and port of an xds-server. May be repeated. Defaults to "+defaultXDSServer+".")
	flags.StringVar(&f.bootstrap, "xds-bootstrap", "", "An xDS bootstrap file, in place of the other --xds flags. Defaults to the kubeconfig's xdsBootstrap, where one is read, then $"+bootstrap.Env+".")
	flags.StringVar(&f.creds.Files.CA, "xds-ca-file", "", "CA of xds-server's certificate. Turns on TLS.")
	flags.StringVar(&f.creds.Files.Cert, "xds-cert-file", "", "Client certificate for xds-server.")
	flags.StringVar(&f.creds.Files.Key, "xds-key-file", "", "Key of the client certificate.")
	flags.StringVar(&f.creds.TokenFile, "xds-token-file", "", "File with a ServiceAccount token for xds-server.")
	flags.StringVar(&f.creds.ServerName, "xds-server-name", "", "Name that every replica's certificate has. Defaults to the host of --xds-server.")
}

// follow takes the bootstrap from the cluster's kubeconfig extension, unless a
// flag says otherwise. A kubeconfig that was not asked for need not load.
func (f *xdsFlags) follow(cluster *clusterFlags) error {
	if f.flagged() {
		return nil
	}
	resolved, err := cluster.resolve()
	if err != nil && (cluster.path != "" || cluster.overrides.CurrentContext != "" || os.Getenv("KUBECONFIG") != "") {
		return err
	}
	f.bootstrap = resolved.XDSBootstrap
	return nil
}

func (f *xdsFlags) flagged() bool {
	return len(f.servers) > 0 || f.bootstrap != "" || f.creds != (bootstrap.Server{})
}

// given reports whether the user said where xds-server is.
func (f *xdsFlags) given() bool {
	return len(f.servers) > 0 || f.bootstrap != "" || os.Getenv(bootstrap.Env) != ""
}

// describe returns the flags as a bootstrap, whose files need not exist on this machine.
func (f *xdsFlags) describe() (bootstrap.Config, error) {
	creds := f.creds
	creds.TLS = creds != bootstrap.Server{}
	if len(f.servers) > 0 || creds.TLS {
		if f.bootstrap != "" {
			return bootstrap.Config{}, errors.New("--xds-bootstrap replaces the other --xds flags: give one or the others")
		}
	} else if path := cmp.Or(f.bootstrap, os.Getenv(bootstrap.Env)); path != "" {
		return bootstrap.Load(path)
	}
	if (creds.Files.Cert == "") != (creds.Files.Key == "") {
		return bootstrap.Config{}, errors.New("--xds-cert-file and --xds-key-file must be given together")
	}
	for _, path := range []*string{&creds.Files.CA, &creds.Files.Cert, &creds.Files.Key, &creds.TokenFile} {
		*path = absolute(*path)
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

// config is describe for a command that will itself connect.
func (f *xdsFlags) config() (bootstrap.Config, error) {
	config, err := f.describe()
	if err == nil {
		if err = config.Servers[0].CheckFiles(); err != nil {
			err = fmt.Errorf("the credentials for xds-server: %w", err)
		}
	}
	return config, err
}

// absolute keeps a path right when it is written into a config that is read elsewhere.
func absolute(path string) string {
	if abs, err := filepath.Abs(path); err == nil && path != "" {
		return abs
	}
	return path
}
