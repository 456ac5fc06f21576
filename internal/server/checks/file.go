package checks

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/internal/files/textfile"
	"github.com/apilb/apilb/internal/server/health"
)

const (
	formatVersion = 1
	maxFile       = 256 << 10
	// maxCustom bounds the load, since every replica runs each check on every server.
	maxCustom   = 16
	maxInterval = time.Hour
)

type document struct {
	Version int     `json:"version"`
	Checks  []entry `json:"checks"`
}

type entry struct {
	Name     string         `json:"name"`
	Get      string         `json:"get"`
	Create   string         `json:"create"`
	Object   map[string]any `json:"object"`
	Interval string         `json:"interval"`
}

// Read returns the checks in an operator's file.
func Read(path string) ([]Custom, error) {
	text, err := textfile.Read(path, maxFile)
	if err != nil {
		return nil, err
	}
	return Parse(text)
}

// Parse reads checks from YAML or JSON.
func Parse(text []byte) ([]Custom, error) {
	var d document
	switch err := textfile.Decode(text, &d, true); {
	case err != nil:
		return nil, err
	case d.Version == 0:
		return nil, fmt.Errorf(`the version is missing: start the file with "version: %d"`, formatVersion)
	case d.Version != formatVersion:
		return nil, fmt.Errorf("version %d is not known to this release, which reads version %d", d.Version, formatVersion)
	case len(d.Checks) > maxCustom:
		return nil, fmt.Errorf("there are %d checks, and the most is %d", len(d.Checks), maxCustom)
	}
	objects, err := objectsIn(text)
	if err != nil {
		return nil, err
	}
	var all []Custom
	for i, e := range d.Checks {
		c, err := e.parse()
		if err == nil && e.Create != "" {
			if i >= len(objects) || len(objects[i]) == 0 {
				err = errors.New(`object: cannot be read; write the keys "checks" and "object" exactly so, in the file's first document`)
			} else {
				c.object = objects[i]
			}
		}
		if err == nil && slices.ContainsFunc(all, func(other Custom) bool { return other.name == c.name }) {
			err = fmt.Errorf("name: %q is given twice", c.name)
		}
		if err != nil {
			return nil, fmt.Errorf("checks[%d]: %w", i, err)
		}
		all = append(all, c)
	}
	return all, nil
}

// objectsIn reads each check's object as kubectl would. Decode leaves every scalar of YAML as text, since it goes by the types of fields.
func objectsIn(text []byte) (objects []json.RawMessage, err error) {
	if !json.Valid(text) {
		if text, err = yaml.YAMLToJSON(text); err != nil {
			return nil, err
		}
	}
	var d struct {
		Checks []struct{ Object json.RawMessage }
	}
	err = json.Unmarshal(text, &d)
	for _, c := range d.Checks {
		objects = append(objects, c.Object)
	}
	return objects, err
}

var validName = regexp.MustCompile(`^[\pL\pN][\pL\pM\pN ._-]{0,62}$`)

func (e entry) parse() (c Custom, err error) {
	c.name = strings.TrimSpace(e.Name)
	if !validName.MatchString(c.name) {
		return c, fmt.Errorf("name: %q is not 1 to 63 letters, digits, spaces, dots, dashes and underscores", e.Name)
	}
	if e.Interval != "" {
		if c.every, err = time.ParseDuration(strings.TrimSpace(e.Interval)); err != nil || c.every < health.FunctionalInterval || c.every > maxInterval {
			return c, fmt.Errorf("interval: %q is not a time from 1s to 1h, such as 10s", e.Interval)
		}
	}
	switch {
	case (e.Get == "") == (e.Create == ""):
		err = errors.New("give either get or create, with a path")
	case e.Get != "" && e.Object != nil:
		err = errors.New("object: only a create has one")
	case e.Get != "":
		if c.path, err = parseGet(strings.TrimSpace(e.Get)); err != nil {
			err = fmt.Errorf("get: %w", err)
		}
	case len(e.Object) == 0:
		err = errors.New("object: a create needs one, such as {metadata: {generateName: check-}}")
	default:
		if c.path, c.api, err = parseCreate(strings.TrimSpace(e.Create)); err != nil {
			err = fmt.Errorf("create: %w", err)
		}
	}
	return c, err
}

var (
	// plainPath has no escape and no dot segment, so that a server can read it in only one way.
	plainPath = regexp.MustCompile(`^(/\.?\w[\w.:@~-]*)+$`)
	// collection has no room for a subresource, some of which ignore dryRun.
	collection = regexp.MustCompile(`^/(?:api/(v1)|apis/([^/]+/[^/]+))(?:/namespaces/[^/]+)?/[a-z][a-z0-9-]*$`)
	// connects matches the paths that lead beyond the apiserver, where even a GET may do anything, and the old form of a watch.
	connects = regexp.MustCompile(`^/(?:api/v1|apis/[^/]+/[^/]+)/(?:(?:proxy|watch)|(?:namespaces/[^/]+/)?[^/]+/[^/]+/(?:proxy|exec|attach|portforward))(?:/|$)`)
)

func parseGet(text string) (string, error) {
	path, rawQuery, _ := strings.Cut(text, "?")
	query, err := url.ParseQuery(rawQuery)
	switch {
	case !plainPath.MatchString(path) || err != nil:
		return "", fmt.Errorf("%q is not a plain path, such as /api/v1/namespaces/default/configmaps/NAME", text)
	case connects.MatchString(path) || query.Has("watch") || query.Has("follow"):
		return "", fmt.Errorf("%q is a watch, a stream or a proxy: a check must be a read that ends, and that can change nothing", text)
	}
	return (&url.URL{Path: path, RawQuery: query.Encode()}).String(), nil
}

func parseCreate(text string) (path, api string, err error) {
	match := collection.FindStringSubmatch(text)
	if match == nil || !plainPath.MatchString(text) {
		return "", "", fmt.Errorf("%q is not the path of a collection with no query, such as /api/v1/namespaces/default/configmaps", text)
	}
	return text + "?dryRun=All", match[1] + match[2], nil
}
