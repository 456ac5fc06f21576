package bootstrap

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/files/textfile"
	"github.com/apilb/apilb/internal/files/tlsfiles"
)

// Server is one xds-server, and the credentials for it.
type Server struct {
	// Address is "host:port".
	Address string
	// TLS is false for plaintext, which has no use for the credentials.
	TLS   bool
	Files tlsfiles.Files
	// ServerName is the name to verify. The default is the host of Address.
	ServerName string
	TokenFile  string
	// NoProxy ignores HTTPS_PROXY.
	NoProxy bool
}

// Name returns the name that the server's certificate must have.
func (s Server) Name() string { return cmp.Or(s.ServerName, address.HostOf(s.Address)) }

// Sibling returns a replica at an address that this server advertised. It must
// prove the same name. The result is false if plaintext would leave the machine
// when the user had kept it on loopback.
func (s Server) Sibling(hostPort string) (Server, bool) {
	allowed := s.TLS || !address.IsLoopback(address.HostOf(s.Address)) || address.IsLoopback(address.HostOf(hostPort))
	s.ServerName, s.Address = s.Name(), hostPort
	return s, allowed
}

// Dial returns a channel to the server. It reads the credentials anew, so a
// client follows their rotation by dialling again for each stream.
func (s Server) Dial() (*grpc.ClientConn, error) {
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 15 * time.Second, Timeout: 5 * time.Second}),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: 5 * time.Second}),
	}
	if s.TLS {
		config, err := s.Files.Client(s.Name())
		if err != nil {
			return nil, err
		}
		options[0] = grpc.WithTransportCredentials(credentials.NewTLS(config))
	}
	if s.TokenFile != "" {
		options = append(options, grpc.WithPerRPCCredentials(bearer{s}))
	}
	if s.NoProxy {
		options = append(options, grpc.WithNoProxy())
	}
	return grpc.NewClient("passthrough:///"+s.Address, options...)
}

func (s Server) token() (string, error) {
	text, err := textfile.Read(s.TokenFile, maxFile)
	token := strings.TrimSpace(string(text))
	if err == nil && token == "" {
		err = fmt.Errorf("%s is empty", s.TokenFile)
	}
	return token, err
}

type bearer struct{ server Server }

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	token, err := b.server.token()
	return map[string]string{"authorization": "Bearer " + token}, err
}

func (bearer) RequireTransportSecurity() bool { return true }

// CheckFiles reports credentials that cannot be read.
func (s Server) CheckFiles() error {
	_, err := s.Files.Client("")
	if err == nil && s.TokenFile != "" {
		_, err = s.token()
	}
	return err
}
