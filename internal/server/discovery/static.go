package discovery

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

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

// ParseStatic reads one member a line: a server's URL or address, then any of node=NAME,
// zone=NAME and weight=N, separated by spaces or commas. A # starts a comment.
// Lines for one address add up, and may not contradict each other.
func ParseStatic(text string) ([]Member, error) {
	var members []Member
	for i, line := range strings.Split(text, "\n") {
		line, _, _ = strings.Cut(line, "#")
		fields := strings.FieldsFunc(line, func(r rune) bool { return unicode.IsSpace(r) || r == ',' || r == ';' })
		if len(fields) == 0 {
			continue
		}
		var err error
		if members, err = addMember(members, fields); err != nil {
			return nil, fmt.Errorf("line %d: %w", i+1, err)
		}
		if len(members) > snapshot.MaxMembers {
			return nil, fmt.Errorf("more than the limit of %d servers", snapshot.MaxMembers)
		}
	}
	if len(members) == 0 {
		return nil, errors.New("no servers: list at least one, such as https://10.0.0.1:6443")
	}
	return members, nil
}

func addMember(members []Member, fields []string) ([]Member, error) {
	server, err := address.ParseServer(unquote(fields[0]))
	if err != nil {
		return nil, err
	}
	if server.Scheme != "https" || server.Prefix != "" {
		return nil, fmt.Errorf("%s: an advertised server must be https, with no path", server)
	}
	// DNS would say that there is no such name, and the server would be left out.
	if host := address.HostOf(server.HostPort); strings.Trim(host, "0123456789.") == "" && !address.IsIP(host) {
		return nil, fmt.Errorf("%q is not an IP address: write four numbers from 0 to 255, with no leading zeros", host)
	}
	at := slices.IndexFunc(members, func(m Member) bool { return m.Address == server.HostPort })
	if at < 0 {
		at, members = len(members), append(members, Member{Address: server.HostPort})
	}
	for _, field := range fields[1:] {
		if err := members[at].set(field); err != nil {
			return nil, err
		}
	}
	return members, nil
}

func (m *Member) set(field string) error {
	key, value, _ := strings.Cut(unquote(field), "=")
	key, value = strings.ToLower(key), unquote(value)
	isName := value != "" && !strings.ContainsFunc(value, func(r rune) bool { return r == '=' || isQuote(r) || !unicode.IsPrint(r) })
	switch {
	case key == "node" && isName:
		return setOnce(m.Address, key, &m.Node, strings.ToLower(value))
	case key == "zone" && isName:
		return setOnce(m.Address, key, &m.Zone, value)
	case key == "weight":
		weight, err := policy.ParseWeight(value)
		if err != nil {
			return err
		}
		return setOnce(m.Address, key, &m.Weight, weight)
	}
	return fmt.Errorf("%q is not node=NAME, zone=NAME or weight=N; put each server on a line of its own", field)
}

func setOnce[T comparable](server, key string, into *T, value T) error {
	if *into != *new(T) && *into != value {
		return fmt.Errorf("%s has both %s=%v and %[2]s=%[4]v: keep one", server, key, *into, value)
	}
	*into = value
	return nil
}

func isQuote(r rune) bool { return unicode.Is(unicode.Quotation_Mark, r) || r == '`' }

// unquote removes a pair of quotes. One alone stays, to be refused.
func unquote(text string) string {
	if runes := []rune(text); len(runes) > 1 && isQuote(runes[0]) && isQuote(runes[len(runes)-1]) {
		return string(runes[1 : len(runes)-1])
	}
	return text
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
