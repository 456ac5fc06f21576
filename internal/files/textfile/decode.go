package textfile

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/go-viper/mapstructure/v2"
	"go.yaml.in/yaml/v3"
)

// Decode reads JSON or YAML into a struct, with keys in any letter case. A field's
// type decides what a value means, and not its look: 050 is fifty for a number
// and "050" for a name. Its errors name the line or the field. If strict, it refuses unknown fields.
func Decode[T any](text []byte, into *T, strict bool) error {
	tree, err := parse(text)
	if err != nil {
		return err
	}
	var seen mapstructure.Metadata
	decoder, err := mapstructure.NewDecoder(&mapstructure.DecoderConfig{
		Result: into, TagName: "json", ZeroFields: true, MatchName: sameKey, DecodeHook: fit, Metadata: &seen,
	})
	if err == nil {
		err = decoder.Decode(tree)
	}
	if bad, is := errors.AsType[*mapstructure.DecodeError](err); is {
		return fmt.Errorf("%s: %w", cmp.Or(bad.Name(), "the text"), bad.Unwrap())
	}
	if strict && len(seen.Unused) > 0 {
		return fmt.Errorf("unknown field %q", slices.Min(seen.Unused))
	}
	return err
}

func sameKey(a, b string) bool { return strings.EqualFold(strings.TrimSpace(a), strings.TrimSpace(b)) }

// fit gives one value of a tree the type of its field. The library's own conversions would read 050 as forty, and 1.5 as one.
func fit(from, to reflect.Type, value any) (any, error) {
	if both, twice := value.(conflict); twice && to.Kind() != reflect.Pointer {
		first, firstErr := fit(from, to, both[0])
		second, secondErr := fit(from, to, both[1])
		if firstErr != nil || secondErr != nil || !reflect.DeepEqual(first, second) {
			return nil, errors.New("given twice, with different values: keep one")
		}
		return first, nil
	}
	fields, isMap := value.(map[string]any)
	switch to.Kind() {
	case reflect.Struct:
		return expect(oneSpelling(fields), isMap, "a set of fields")
	case reflect.Map:
		return expect(fields, isMap, "a set of fields")
	case reflect.Slice:
		items, isList := value.([]any)
		return expect(items, isList, "a list")
	case reflect.String:
		text, isText := value.(string)
		return expect(text, isText, "text")
	case reflect.Bool:
		var truth *bool
		err := yaml.Unmarshal([]byte(word(value)), &truth)
		return expect(truth != nil && *truth, err == nil && truth != nil, "true or false")
	case reflect.Int:
		// ParseFloat comes first, because to ParseInt a leading zero means octal.
		if number, err := strconv.ParseFloat(strings.ReplaceAll(word(value), "_", ""), 64); err == nil && math.Abs(number) < 1<<53 {
			return expect(int(number), number == math.Trunc(number), "a whole number")
		}
		number, err := strconv.ParseInt(word(value), 0, 0)
		return expect(number, err == nil, "a whole number")
	default:
		return value, nil
	}
}

func expect[T any](value T, fits bool, kind string) (T, error) {
	if !fits {
		return value, errors.New("must be " + kind)
	}
	return value, nil
}

func word(value any) string { return strings.ToLower(strings.TrimSpace(fmt.Sprint(value))) }

// oneSpelling joins the keys that name one field, of which the library would take any.
func oneSpelling(fields map[string]any) map[string]any {
	joined, first := map[string]any{}, map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		first[word(key)] = cmp.Or(first[word(key)], key)
		set(joined, first[word(key)], fields[key])
	}
	return joined
}

// Beside resolves a path that a file gave, relative to that file.
func Beside(file, path string) string {
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(filepath.Dir(file), path)
}
