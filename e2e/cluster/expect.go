package cluster

import "strings"

// Value is Must for a call that returns a value: Value(f())(t).
func Value[V any](value V, err error) func(T) V {
	return func(t T) V {
		t.Helper()
		Must(t, err)
		return value
	}
}

// Contains fails the test for each of the wants that the text lacks.
func Contains(t T, text string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(text, want) {
			t.Errorf("want %q in:\n%s", want, text)
		}
	}
}
