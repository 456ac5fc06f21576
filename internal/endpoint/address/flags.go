package address

import (
	"encoding/csv"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// ListenVar adds a flag that holds what Listen returns, or "" if it is given empty.
func ListenVar(flags *pflag.FlagSet, into *string, name, value, usage string) {
	*into = value
	flags.Var(single{into, Listen}, name, usage)
}

// DialVar adds a flag that holds what Dial returns, or "" if it is given empty.
func DialVar(flags *pflag.FlagSet, into *string, name, value, usage string) {
	*into = value
	flags.Var(single{into, Dial}, name, usage)
}

type single struct {
	into  *string
	parse func(string) (string, error)
}

func (single) Type() string     { return "address" }
func (s single) String() string { return *s.into }

func (s single) Set(text string) (err error) {
	text = strings.TrimSpace(text)
	if text != "" {
		if text, err = s.parse(text); err != nil {
			return err
		}
	}
	*s.into = text
	return nil
}

// Items returns a list's entries without the spaces around them, and without the empty ones that a stray comma leaves.
func Items(texts []string) []string {
	var items []string
	for _, text := range texts {
		text = strings.TrimSpace(text)
		if text != "" {
			items = append(items, text)
		}
	}
	return items
}

// splitItems reads a flag's list as CSV, as pflag does. Line ends separate too, as in "$(cat FILE)".
func splitItems(text string) ([]string, error) {
	reader := csv.NewReader(strings.NewReader(text))
	reader.TrimLeadingSpace, reader.FieldsPerRecord = true, -1
	lines, err := reader.ReadAll()
	return Items(slices.Concat(lines...)), err
}

// ListVar adds a flag that takes a list, and may be repeated. It holds the
// list's Items, for the caller to parse. What into holds is the default.
func ListVar(flags *pflag.FlagSet, into *[]string, name, usage string) {
	flags.Var(&list{into: into}, name, usage)
}

type list struct {
	into  *[]string
	given bool
}

func (*list) Type() string     { return "stringSlice" }
func (l *list) String() string { return strings.Join(*l.into, ",") }

func (l *list) Set(text string) error {
	items, err := splitItems(text)
	if !l.given {
		*l.into, l.given = nil, true
	}
	*l.into = append(*l.into, items...)
	return err
}

// MapVar adds a flag that takes a list of ADVERTISED=REACHABLE, and holds a valid
// Map. If it is repeated, a later entry for an address replaces an earlier one.
func MapVar(flags *pflag.FlagSet, into *map[string]string, name, usage string) {
	flags.Var(mapping{into}, name, usage)
}

type mapping struct{ into *map[string]string }

func (mapping) Type() string { return "stringToString" }

func (m mapping) String() string {
	var entries []string
	for _, from := range slices.Sorted(maps.Keys(*m.into)) {
		entries = append(entries, from+"="+(*m.into)[from])
	}
	return strings.Join(entries, ",")
}

func (m mapping) Set(text string) error {
	items, err := splitItems(text)
	if err != nil {
		return err
	}
	given := Map{}
	for _, item := range items {
		from, to, _ := strings.Cut(item, "=")
		if err := given.add(from, to); err != nil {
			return err
		}
	}
	if *m.into == nil {
		*m.into = Map{}
	}
	maps.Copy(*m.into, given)
	return nil
}
