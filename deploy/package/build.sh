#!/bin/sh
# Usage: build.sh FOLDER OS/ARCH...
# Builds an archive for each platform, a Debian package for each Linux one, and their checksums. Run it in the repository's top folder.
set -eu
out=$1
shift
fail() { echo "error: $1" >&2 && exit 1; }

# A commit with no tag gets a version that sorts by its time, so that apt takes a later one for an upgrade.
[ -n "${VERSION:-}" ] || VERSION=$(git describe --tags --exact-match --match 'v[0-9]*' 2>/dev/null ||
	TZ=UTC git log -1 --date=format-local:%Y%m%d%H%M%S --format=v0.0.0-%cd.%h) || fail "this is no git clone: set VERSION, such as VERSION=v1.2.3"
echo "$VERSION" | grep -Eqx 'v[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.]+)?' || fail "VERSION is '$VERSION': give one like v1.2.3 or v1.2.3-rc.1"
export VERSION
case "$*" in *linux/*) command -v dpkg-deb >/dev/null || fail "a Debian package needs dpkg-deb: install dpkg" ;; esac

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
umask 022
mkdir -p "$out" "$stage/out"

# package PROGRAMS ARCH. It has no scripts and no units: installing it starts nothing, and removing it stops nothing.
package() {
	root=$stage/root-$2
	# In Debian's versions it is a tilde that sorts before the release.
	version=$(echo "${VERSION#v}" | tr - '~')
	mkdir -p "$root/DEBIAN" "$root/usr/bin" "$root/usr/share/doc/apilb"
	cp "$1/apilb" "$1/apilb-proxy" "$1/xds-server" "$root/usr/bin/"
	ln -s apilb "$root/usr/bin/kubectl-apilb"
	cp LICENSE "$root/usr/share/doc/apilb/copyright"
	cp README.md CHANGELOG.md "$root/usr/share/doc/apilb/"
	{
		cat deploy/package/control
		printf 'Version: %s\nArchitecture: %s\nInstalled-Size: %s\n' "$version" "$2" "$(du -sk "$root/usr" | cut -f1)"
	} >"$root/DEBIAN/control"
	dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$stage/out/apilb_${version}_$2.deb" >/dev/null
}

for platform; do
	os=${platform%/*} arch=${platform#*/}
	programs=$stage/$os-$arch
	echo "==> Building $VERSION for $platform"
	GOOS=$os GOARCH=$arch sh deploy/package/compile.sh "$programs"
	cp LICENSE README.md "$programs/"
	tar -C "$programs" --owner=0 --group=0 --numeric-owner -czf "$stage/out/apilb_${os}_$arch.tar.gz" LICENSE README.md apilb apilb-proxy xds-server
	if [ "$os" = linux ]; then package "$programs" "$arch"; fi
done

# An earlier build is replaced only by a whole new one.
(cd "$stage/out" && sha256sum apilb_* >checksums.txt)
rm -f "$out"/apilb_*.deb "$out"/apilb_*.tar.gz
mv "$stage"/out/* "$out/"
ls "$out"
