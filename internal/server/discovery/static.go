package discovery

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/files/textfile"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/program/ratelog"
	"github.com/apilb/apilb/pkg/snapshot"
)

const (
	maxStaticFile = 64 << 10
	// pollEvery is how often a file is read and names are resolved again.
	pollEvery = 2 * time.Second
)

// ParseStatic reads one member a line: a server's URL or address, then any of
// node=NAME, zone=NAME and weight=N. A # starts a comment.
func ParseStatic(text string) ([]Member, error) {
	var members []Member
	for i, line := range strings.Split(text, "\n") {
		line, _, _ = strings.Cut(line, "#")
		fields := strings.Fields(line)
		if len(fields) == 0 {
			continue
		}
		m, err := parseMember(fields)
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", i+1, err)
		}
		if members = append(members, m); len(members) > snapshot.MaxMembers {
			return nil, fmt.Errorf("more than the limit of %d servers", snapshot.MaxMembers)
		}
	}
	if len(members) == 0 {
		return nil, errors.New("no servers: list at least one, such as https://10.0.0.1:6443")
	}
	return members, nil
}

func parseMember(fields []string) (Member, error) {
	server, err := address.ParseServer(fields[0])
	if err != nil {
		return Member{}, err
	}
	if server.Scheme != "https" || server.Prefix != "" {
		return Member{}, fmt.Errorf("%s: an advertised server must be https, with no path", server)
	}
	m := Member{Address: server.HostPort}
	for _, field := range fields[1:] {
		switch key, value, _ := strings.Cut(field, "="); {
		case strings.EqualFold(key, "node") && value != "":
			m.Node = strings.ToLower(value)
		case strings.EqualFold(key, "zone") && value != "":
			m.Zone = value
		case strings.EqualFold(key, "weight"):
			if m.Weight, err = policy.ParseWeight(value); err != nil {
				return Member{}, err
			}
		default:
			return Member{}, fmt.Errorf("%q is not node=NAME, zone=NAME or weight=N; put each server on a line of its own", field)
		}
	}
	return m, nil
}

// ReadStatic reads a file in the format of ParseStatic.
func ReadStatic(path string) ([]Member, error) {
	text, err := textfile.Read(path, maxStaticFile)
	if err != nil {
		return nil, err
	}
	members, err := ParseStatic(string(text))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return members, nil
}

// Poll follows what list returns. While that fails, the last members stay.
func Poll(list func(context.Context) ([]Member, error)) Source {
	return func(ctx context.Context, update func([]Member)) {
		logError := ratelog.New(ctx, "Cannot list the servers; the last list stays")
		wait.UntilWithContext(ctx, func(ctx context.Context) {
			ctx, cancel := context.WithTimeout(ctx, 5*pollEvery)
			defer cancel()
			if members, err := list(ctx); err != nil {
				logError(err)
			} else {
				update(members)
			}
		}, pollEvery)
	}
}
