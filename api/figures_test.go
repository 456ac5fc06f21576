package api

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

func TestTheREADMEsFiguresAreTheBenchmarks(t *testing.T) {
	find := func(path, pattern string) string {
		text, err := os.ReadFile(path)
		match := regexp.MustCompile(pattern).FindStringSubmatch(strings.ReplaceAll(string(text), "\r", ""))
		if err != nil || match == nil {
			t.Fatalf("%s has nothing like %s (%v)", path, pattern, err)
		}
		return match[1]
	}
	const summary = `(\| Three apiservers \|.*\n(?:\|.*\n)+)`
	for readme, benchmarks := range map[string]string{
		summary:                          summary,
		`A cached GET takes (\S+) times`: `\| A cached GET \|.* (\S+) \|\n`,
	} {
		if got, want := find("../README.md", readme), find("../docs/benchmarks.md", benchmarks); got != want {
			t.Errorf("the README has\n%s\nand docs/benchmarks.md\n%s", got, want)
		}
	}
}
