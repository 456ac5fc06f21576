# Functions for the test's scripts in the guest, which has no registry. They make images from the programs at hand.

# image NAME COMMAND FILE...: imports an image with the files. Programs go into /usr/local/bin, and bring their libraries.
# Those in /opt are only linked to, since an emulated processor takes minutes to hash them.
image() {
	local name=$1 command=$2 dir file
	shift 2
	dir=$(mktemp -d)
	mkdir -p "$dir/root/usr/local/bin"
	for file; do
		case $file in
		*.so) cp --parents "$file" "$dir/root" ;;
		/opt/*) ln -s "$file" "$dir/root/usr/local/bin/" ;;
		*) cp "$file" "$dir/root/usr/local/bin/" ;;
		esac
	done
	# ldd does not name the loader of a program that needs no library.
	cp -L --parents /lib64/ld-linux-x86-64.so.2 "$dir/root"
	{ ldd "$@" 2>/dev/null || true; } | awk '/^\t/ { for (i = 1; i <= NF; i++) if ($i ~ /^\//) print $i }' | sort -u | xargs -r cp -L --parents -t "$dir/root"
	tar -C "$dir/root" -cf "$dir/layer.tar" .
	cat >"$dir/config.json" <<-END
		{"architecture": "amd64", "os": "linux", "config": {"Env": ["PATH=/usr/local/bin"], "Cmd": $command},
		 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(openssl sha256 -r "$dir/layer.tar" | cut -d' ' -f1)"]}}
	END
	echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$name\"], \"Layers\": [\"layer.tar\"]}]" >"$dir/manifest.json"
	tar -C "$dir" -c manifest.json config.json layer.tar | ctr -n k8s.io images import -
	rm -r "$dir"
}

# use VERSION PROGRAM...: installs Kubernetes' programs, as its packages would.
use() {
	local version=$1 program
	shift
	for program; do ln -sf "/opt/$version/$program" /usr/bin/; done
}

# pause_image comes first. It also has containerd mount /opt in every container.
pause_image() {
	ctr oci spec | sed 's/: 1024\b/: 65536/; /"mounts": \[/a {"destination": "/opt", "type": "bind", "source": "/opt", "options": ["rbind", "ro"]},' >/etc/containerd/base.json
	echo 'base_runtime_spec = "/etc/containerd/base.json"' >>/etc/containerd/config.toml
	systemctl restart containerd
	image registry.k8s.io/pause:3.10.1 '["busybox", "sleep", "2147483647"]' /bin/busybox
}

# kube_proxy_image VERSION
kube_proxy_image() {
	image "registry.k8s.io/kube-proxy:$1" '[]' "/opt/$1/kube-proxy" /usr/sbin/iptables{,-save,-restore} \
		/usr/lib/x86_64-linux-gnu/xtables/lib{xt_{standard,comment,conntrack,tcp,udp,mark,MARK,addrtype,statistic,DNAT,MASQUERADE,nfacct},ipt_REJECT}.so
}

# control_plane_images VERSION. The test runs no CoreDNS, but kubeadm wants an image of that name.
control_plane_images() {
	local name
	for name in $("/opt/$1/kubeadm" config images list --kubernetes-version "$1"); do
		case $name in
		*/kube-proxy:*) kube_proxy_image "$1" ;;
		*/kube-*) image "$name" '[]' "/opt/$1/$(basename "${name%:*}")" ;;
		*/etcd:*) image "$name" '[]' /opt/etcd ;;
		*/pause:3.10.1) ;;
		*) ctr -n k8s.io images tag --force registry.k8s.io/pause:3.10.1 "$name" ;;
		esac
	done
}

# apilb_image NAME: builds deploy/Dockerfile. Its first stage needs an image from a registry, so programs built outside stand in for it.
apilb_image() {
	mkdir -p /tmp/build/out /tmp/build/etc/ssl/certs
	cp /opt/apilb/bin/* /tmp/build/out/
	cp /etc/ssl/certs/ca-certificates.crt /tmp/build/etc/ssl/certs/
	buildah build --network host --build-context build=/tmp/build -f deploy/Dockerfile -t "docker-archive:/tmp/apilb.tar:$1" .
	ctr -n k8s.io images import /tmp/apilb.tar
}

# files: lists what an installation could touch.
files() {
	find /etc /usr/local /var/lib/apilb /var/lib/kubelet/apilb* -printf '%p %y %m %l\n' 2>/dev/null | sort || true
	find /etc /usr/local -type f -exec md5sum {} + | sort -k2
}

# readable_by proxy|xds-server: lists the secrets and sockets of this guest that the running service reaches.
readable_by() {
	local unit=apilb-$1.service other roots=/proc/1/root
	# These stand for an etcd whose data is in an unusual place, and for a daemon that is root with no capabilities, as the proxy is.
	mkdir -p /srv/etcd && echo data | tee /srv/etcd/db >/dev/shm/db
	systemd-run --quiet --unit=bystander --service-type=exec -p CapabilityBoundingSet= sleep 600
	for other in bystander apilb-proxy apilb-xds-server; do
		test "$other.service" = "$unit" || roots+=" /proc/$(systemctl show --property MainPID --value "$other")/root"
	done
	cp /bin/busybox /opt/sandbox.sh /lib/
	cat >/lib/sandbox.env <<-END
		ROOTS='$roots'
		FILES='/etc/apilb/node/given/proxy/client.pem /etc/apilb/node/given/xds-server/xds-server.pem /etc/apilb/node/xds-server.pem
		/var/lib/apilb/node/serving/apilb-ca.key /var/lib/kubelet/pki/kubelet-client-current.pem /etc/shadow /dev/vda /srv/etcd/db /dev/shm/db
		/run/containerd/containerd.sock /run/systemd/private /run/dbus/system_bus_socket /var/lib/etcd/member/snap/db
		$(find /etc/kubernetes -name '*.key' -o -name '*.conf')'
	END
	mkdir -p "/run/systemd/system/$unit.d"
	printf '[Service]\nExecReload=/lib/busybox sh /lib/sandbox.sh\n' >"/run/systemd/system/$unit.d/look.conf"
	systemctl daemon-reload
	systemctl reload "$unit"
	systemctl stop bystander
	cat "/var/lib/$(systemctl show --property StateDirectory --value "$unit")/readable"
}
