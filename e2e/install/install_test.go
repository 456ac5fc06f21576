// Package install tests the ways to get apilb. Unlike the other end-to-end tests, these reach Go's module proxy.
package install

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
)

const module = "github.com/apilb/apilb"

var names = []string{"apilb", "apilb-proxy", "xds-server"}

// shell runs a script in a folder, with this machine's Go and no other. It has no time limit, since Go's cache may be empty.
// Go gets the flags of a release, so that these tests compile each dependency only once between them.
func shell(ctx context.Context, dir, script string) (string, error) {
	cmd := exec.CommandContext(ctx, "sh", "-euc", script)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "CLONE="+programs.Root(), "GOTOOLCHAIN=local", "GOWORK=off", "CGO_ENABLED=0", "GOFLAGS=-trimpath -tags=grpcnotrace -ldflags=-w", "MAKEFLAGS=")
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func run(t *testing.T, dir, script string) string {
	t.Helper()
	out, err := shell(t.Context(), dir, script)
	if err != nil {
		t.Fatalf("%s\n%v:\n%s", script, err, out)
	}
	return out
}

// block returns the first code block of a page that has the given text.
func block(t *testing.T, page, having string) string {
	t.Helper()
	for _, match := range regexp.MustCompile("(?ms)^```\\w*\n(.*?)^```").FindAllStringSubmatch(page, -1) {
		if strings.Contains(match[1], having) {
			return match[1]
		}
	}
	t.Fatalf("no code block has %q", having)
	return ""
}

func TestTheManualsGoProgramBuildsWithTheOldestGo(t *testing.T) {
	dir, page := t.TempDir(), string(cluster.Value(os.ReadFile(filepath.Join(programs.Root(), "docs", "go-clients.md")))(t))
	save := func(source string) {
		cluster.Must(t, os.WriteFile(filepath.Join(dir, "main.go"), []byte(source), 0o600))
	}
	save(block(t, page, "package main"))
	run(t, dir, block(t, page, "go mod init")+"go vet .")
	// A newer client-go may need a newer Go. The steps must leave it at the one that we require, whatever has been published since.
	const version = "go list -m k8s.io/client-go"
	if got, want := run(t, dir, version), run(t, programs.Root(), version); got != want {
		t.Errorf("the steps chose %s, want %s", got, want)
	}
	for _, release := range programs.Releases {
		t.Run("the program in the README of "+release, func(t *testing.T) {
			save(block(t, run(t, programs.Root(), "git show "+release+":README.md"), "package main"))
			run(t, dir, "go mod tidy && go vet .")
		})
	}
}

// Git is told to take the repository's URL for this clone, so the last commit is what is installed.
func TestGoInstallFromGit(t *testing.T) {
	dir := t.TempDir()
	// The module cache is a new one, so that yours gets no made-up version. It is filled from yours.
	out := run(t, dir, `go mod download -C "$CLONE"
export GOPROXY="file://$(go env GOMODCACHE)/cache/download" GOSUMDB=off GOPRIVATE=`+module+`
export GOMODCACHE="$PWD/modules" GOBIN="$PWD/bin" GOFLAGS="$GOFLAGS -modcacherw"
export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="url.file://$CLONE.insteadOf" GIT_CONFIG_VALUE_0=https://`+module+` GIT_ALLOW_PROTOCOL=file
go install `+module+`/cmd/...@HEAD
ls bin && bin/apilb version`)
	cluster.Contains(t, out, strings.Join(names, "\n"), run(t, programs.Root(), `printf %.12s "$(git rev-parse HEAD)"`))
}

func TestTheArchiveAndThePackageHaveEveryProgram(t *testing.T) {
	dir := t.TempDir()
	out := run(t, dir, `(cd "$CLONE" && VERSION=v1.2.3-rc.1 sh deploy/package/build.sh "$OLDPWD/dist" linux/`+runtime.GOARCH+`)
cd dist && sha256sum -c checksums.txt
mkdir ../archive && tar -C ../archive -xf apilb_linux_*.tar.gz
dpkg-deb -x apilb_*.deb ../package && dpkg-deb -f apilb_*.deb`)
	cluster.Contains(t, out, ".tar.gz: OK", ".deb: OK", "Package: apilb\n", "Version: 1.2.3~rc.1\n", "Architecture: "+runtime.GOARCH+"\n")
	for _, folder := range []string{"archive/", "package/usr/bin/"} {
		for _, name := range names {
			cluster.Contains(t, run(t, dir, folder+name+" --version"), "v1.2.3-rc.1")
		}
	}
	cluster.Contains(t, run(t, dir, "package/usr/bin/kubectl-apilb --help"), "kubectl apilb")
}

func TestAPackageIsRefusedAVersionThatAptCannotOrder(t *testing.T) {
	out, err := shell(t.Context(), programs.Root(), "VERSION='latest; true' sh deploy/package/build.sh '"+t.TempDir()+"' linux/amd64")
	if err == nil || !strings.Contains(out, "give one like v1.2.3") {
		t.Errorf("it printed %q (%v)", out, err)
	}
}
