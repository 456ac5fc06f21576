#!/bin/sh
# Builds the guest's disk, kernel and initrd into the folder $1, from Debian's packages. Run it as root.
set -eu
out=$1
rm -rf --one-file-system "$out"
mkdir -p "$out"
mmdebstrap --variant=apt \
	--include=linux-image-cloud-amd64,systemd-sysv,udev,dbus,kmod,procps,iproute2,iptables,nftables \
	--include=containerd,runc,containernetworking-plugins,buildah,busybox-static,ca-certificates,curl \
	--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
	--customize-hook="chroot \"\$1\" sh -eu < '$(dirname "$0")/configure.sh'" \
	bookworm "$out/root"
mv "$out"/root/boot/vmlinuz-* "$out/kernel"
mv "$out"/root/boot/initrd.img-* "$out/initrd"
mke2fs -q -t ext4 -d "$out/root" "$out/disk" 8G
rm -rf --one-file-system "$out/root"
