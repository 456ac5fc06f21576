// Package bootstrap reads and writes gRPC's xDS bootstrap file (gRFC A27, with
// A65 for TLS and A97 for tokens).
package bootstrap

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/files/textfile"
	"github.com/apilb/apilb/internal/files/tlsfiles"
)

// Env names the variable that gives a bootstrap file when nothing else does.
const Env = "APILB_XDS_BOOTSTRAP"

const maxFile = 1 << 20

// Config says how to reach the control plane.
type Config struct {
	// Servers is never empty.
	Servers []Server
	// NodeID may be shared by a whole fleet, so it is not an affinity key.
	NodeID string
	// Zone is the node's locality.
	Zone string
}

// file is the format. Like gRPC, it ignores fields that it does not know.
type file struct {
	Servers []fileServer `json:"xds_servers"`
	Node    struct {
		ID       string `json:"id,omitempty"`
		Locality struct {
			Zone string `json:"zone,omitempty"`
		} `json:"locality,omitzero"`
	} `json:"node"`
}

type fileServer struct {
	URI          string      `json:"server_uri"`
	ChannelCreds []fileCreds `json:"channel_creds"`
	CallCreds    []fileCreds `json:"call_creds,omitempty"`
	Features     []string    `json:"server_features,omitempty"`
}

type fileCreds struct {
	Type   string `json:"type"`
	Config struct {
		CA    string `json:"ca_certificate_file,omitempty"`
		Cert  string `json:"certificate_file,omitempty"`
		Key   string `json:"private_key_file,omitempty"`
		Token string `json:"jwt_token_file,omitempty"`
		// ServerName is our own addition.
		ServerName string `json:"server_name,omitempty"`
	} `json:"config,omitzero"`
}

// Load reads a bootstrap file. Paths in it are relative to the file.
func Load(path string) (Config, error) {
	text, err := textfile.Read(path, maxFile)
	if err == nil {
		var config Config
		if config, err = Parse(text, path); err == nil {
			return config, nil
		}
	}
	return Config{}, fmt.Errorf(`xDS bootstrap %s: %w; "apilb bootstrap client" prints a valid one`, path, err)
}

// Parse reads the text of the file at path.
func Parse(text []byte, path string) (Config, error) {
	var f file
	if err := textfile.Decode(text, &f, false); err != nil {
		return Config{}, err
	}
	if len(f.Servers) == 0 {
		return Config{}, errors.New("xds_servers: at least one server is required")
	}
	config := Config{NodeID: strings.TrimSpace(f.Node.ID), Zone: strings.TrimSpace(f.Node.Locality.Zone)}
	for i, entry := range f.Servers {
		server, err := entry.parse(path)
		if err != nil {
			return Config{}, fmt.Errorf("xds_servers[%d].%w", i, err)
		}
		config.Servers = append(config.Servers, server)
	}
	return config, nil
}

func (f fileServer) parse(path string) (Server, error) {
	hostPort, err := ParseAddress(f.URI)
	if err != nil {
		return Server{}, fmt.Errorf("server_uri: %w", err)
	}
	server := Server{Address: hostPort}
	beside := func(name string) string { return textfile.Beside(path, strings.TrimSpace(name)) }
	creds, kind := firstOfType(f.ChannelCreds, "insecure", "tls")
	switch kind {
	case "":
		return Server{}, errors.New(`channel_creds: needs an entry whose type is "tls" or "insecure"`)
	case "tls":
		server.TLS, server.ServerName = true, strings.TrimSpace(creds.Config.ServerName)
		server.Files = tlsfiles.Files{CA: beside(creds.Config.CA), Cert: beside(creds.Config.Cert), Key: beside(creds.Config.Key)}
		if _, err := server.Files.Client(""); err != nil {
			return Server{}, fmt.Errorf("channel_creds: %w", err)
		}
	}
	if creds, kind := firstOfType(f.CallCreds, "jwt_token_file"); kind != "" {
		server.TokenFile = beside(creds.Config.Token)
		if !server.TLS {
			return Server{}, errors.New(`call_creds: a token needs channel_creds of type "tls"`)
		}
		if _, err := server.token(); err != nil {
			return Server{}, fmt.Errorf("call_creds: jwt_token_file: %w", err)
		}
	}
	return server, nil
}

// firstOfType follows gRPC: the first entry of a supported type counts.
func firstOfType(entries []fileCreds, supported ...string) (fileCreds, string) {
	for _, entry := range entries {
		for _, kind := range supported {
			if strings.EqualFold(strings.TrimSpace(entry.Type), kind) {
				return entry, kind
			}
		}
	}
	return fileCreds{}, ""
}

// ParseAddress reads an xds-server's address, with or without gRPC's "dns:///".
func ParseAddress(text string) (string, error) {
	return address.Dial(strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), "dns:///"))
}

// Marshal returns the file's text.
func (c Config) Marshal() ([]byte, error) {
	var f file
	f.Node.ID, f.Node.Locality.Zone = cmp.Or(c.NodeID, "apilb-client"), c.Zone
	for _, s := range c.Servers {
		channel := fileCreds{Type: "insecure"}
		if s.TLS {
			channel.Type = "tls"
			channel.Config.CA, channel.Config.Cert, channel.Config.Key = s.Files.CA, s.Files.Cert, s.Files.Key
			channel.Config.ServerName = s.ServerName
		}
		// A replica that lacks a cluster, as when it has just started, must not make gRPC drop it.
		entry := fileServer{URI: s.Address, ChannelCreds: []fileCreds{channel}, Features: []string{"xds_v3", "ignore_resource_deletion"}}
		if s.TokenFile != "" {
			call := fileCreds{Type: "jwt_token_file"}
			call.Config.Token = s.TokenFile
			entry.CallCreds = []fileCreds{call}
		}
		f.Servers = append(f.Servers, entry)
	}
	text, err := json.MarshalIndent(f, "", "  ")
	return append(text, '\n'), err
}
