package textfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"

	"sigs.k8s.io/yaml"
)

// Decode reads JSON or YAML into a struct, with keys in any letter case. Its
// errors name the line or the field. If strict, it refuses unknown fields.
func Decode[T any](text []byte, into *T, strict bool) error {
	// The YAML parser refuses some valid JSON, such as "\/" or a stray tab.
	if !json.Valid(text) {
		converted, err := yaml.YAMLToJSONStrict(text)
		if err != nil {
			return fmt.Errorf("not valid JSON or YAML: %w", err)
		}
		text = converted
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	if strict {
		decoder.DisallowUnknownFields()
	}
	err := decoder.Decode(into)
	if mismatch, is := errors.AsType[*json.UnmarshalTypeError](err); is {
		if mismatch.Field == "" {
			return fmt.Errorf("the text must be %s, not a %s", describe(mismatch.Type), mismatch.Value)
		}
		return fmt.Errorf("%s: must be %s, not this %s", mismatch.Field, describe(mismatch.Type), mismatch.Value)
	}
	return err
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
