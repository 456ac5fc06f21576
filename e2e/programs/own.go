package programs

import (
	"fmt"
	"os"
	"path/filepath"
)

// Releases are the commits of apilb that count as released, oldest first.
var Releases = []string{"7953d10", "4076759"}

// own builds one of our programs, with the race detector if this process has it.
func own(name Name) (string, error) {
	path, args := filepath.Join(Root(), "bin", string(name)), []string{"go", "build"}
	if Race {
		path, args = filepath.Join(Root(), "bin", "race", string(name)), append(args, "-race")
	}
	say("Building %s", name)
	return path, run(Root(), append(args, "-o", path, "./cmd/"+string(name))...)
}

// static builds one of our programs as the packages have it.
func static(name Name) (string, error) {
	say("Building %s as it is released", name)
	return filepath.Join(Root(), "bin", "static", string(name)), run(Root(), "make", "static")
}

// Of names XDSServer or APILB as one of the Releases had it.
func (n Name) Of(release string) Name { return n + Name(ofRelease+release) }

const ofRelease = "-of-"

// OfRelease returns the path of name.Of(commit). Like Require, it needs the network.
func OfRelease(commit string, name Name) (string, error) { return provide(name.Of(commit)) }

func release(cache, commit string, name Name) (string, error) {
	dir := filepath.Join(cache, "apilb-"+commit)
	return filepath.Join(dir, "bin", string(name)), install(dir, "and building the release "+commit, func() error {
		if err := os.MkdirAll(dir, 0o750); err != nil {
			return err
		}
		archive := filepath.Join(dir, "source.tar")
		if err := run(Root(), "git", "archive", "-o", archive, commit); err != nil {
			return fmt.Errorf("%w\nthis needs a clone with its whole history: run git fetch --unshallow", err)
		}
		if err := run(dir, "tar", "-xf", archive); err != nil {
			return err
		}
		return run(dir, "env", "CGO_ENABLED=0", "GOWORK=off", "go", "build", "-buildvcs=false", "-trimpath", "-tags", "grpcnotrace", "-ldflags", "-s -w", "-o", "bin/", "./cmd/...")
	})
}
