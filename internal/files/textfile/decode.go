package textfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Decode reads JSON or YAML into a struct, with keys in any letter case. A field's
// type decides what a value means, and not its look: 050 is fifty for a number
// and "050" for a name. Its errors name the line or the field. If strict, it refuses unknown fields.
func Decode[T any](text []byte, into *T, strict bool) error {
	tree, err := parse(text)
	if err == nil {
		tree, err = fit(tree, reflect.TypeFor[T](), "")
	}
	if err == nil {
		text, err = json.Marshal(tree)
	}
	if err != nil {
		return err
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	if strict {
		decoder.DisallowUnknownFields()
	}
	err = decoder.Decode(into)
	if mismatch, is := errors.AsType[*json.UnmarshalTypeError](err); is {
		if mismatch.Field == "" {
			return fmt.Errorf("the text must be %s, not a %s", describe(mismatch.Type), mismatch.Value)
		}
		return fmt.Errorf("%s: must be %s, not this %s", mismatch.Field, describe(mismatch.Type), mismatch.Value)
	}
	return err
}

// fit gives a tree's text the types of t. What does not fit is left for encoding/json to report.
func fit(tree any, t reflect.Type, path string) (fitted any, err error) {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	switch value := tree.(type) {
	case conflict:
		return nil, givenTwice(path)
	case string:
		return fitText(value, t), nil
	case []any:
		for i := 0; t.Kind() == reflect.Slice && i < len(value) && err == nil; i++ {
			value[i], err = fit(value[i], t.Elem(), fmt.Sprintf("%s[%d]", path, i))
		}
	case map[string]any:
		return fitFields(value, t, path)
	}
	return tree, err
}

func fitFields(fields map[string]any, t reflect.Type, path string) (map[string]any, error) {
	fitted := map[string]any{}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		name, elem := member(t, key)
		if elem == nil {
			fitted[key] = nil
			continue
		}
		where := strings.TrimPrefix(path+"."+name, ".")
		value, err := fit(fields[key], elem, where)
		if err != nil {
			return nil, err
		}
		if other, twice := fitted[name]; twice && !reflect.DeepEqual(other, value) {
			return nil, givenTwice(where)
		}
		fitted[name] = value
	}
	return fitted, nil
}

func givenTwice(path string) error {
	return fmt.Errorf("%q is given twice, with different values: keep one", path)
}

// member returns the name and the type of what a key sets in t. The type is nil if it sets nothing.
func member(t reflect.Type, key string) (string, reflect.Type) {
	if t.Kind() == reflect.Map {
		return key, t.Elem()
	}
	if t.Kind() == reflect.Struct {
		for _, field := range reflect.VisibleFields(t) {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if name == "" {
				name = field.Name
			}
			if strings.EqualFold(name, strings.TrimSpace(key)) {
				return name, field.Type
			}
		}
	}
	return key, nil
}

func fitText(text string, t reflect.Type) any {
	word := strings.ToLower(strings.TrimSpace(text))
	switch t.Kind() {
	case reflect.Bool:
		var truth *bool
		if yaml.Unmarshal([]byte(word), &truth) == nil && truth != nil {
			return *truth
		}
	case reflect.Int:
		// ParseFloat comes first, because to ParseInt a leading zero means octal.
		if number, err := strconv.ParseFloat(strings.ReplaceAll(word, "_", ""), 64); err == nil && math.Abs(number) < 1<<53 {
			return number
		}
		if number, err := strconv.ParseInt(word, 0, 64); err == nil {
			return number
		}
	default:
	}
	return text
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Slice:
		return "a list"
	case reflect.Struct, reflect.Map:
		return "a set of fields"
	case reflect.Bool:
		return "true or false"
	case reflect.String:
		return "text"
	default:
		return "a whole number"
	}
}

// Beside resolves a path that a file gave, relative to that file.
func Beside(file, path string) string {
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(filepath.Dir(file), path)
}
