# Runs inside the guest's new root folder, and prepares it as kubeadm's installation guide does.
write() { mkdir -p "$(dirname "$1")" && cat >"$1"; }

echo guest >/etc/hostname
echo '127.0.0.1 localhost guest' >/etc/hosts
: >/etc/resolv.conf
printf '%s\n' '/dev/vda / ext4 defaults 0 0' '/dev/vdb /opt ext4 ro,x-systemd.device-timeout=0 0 0' >/etc/fstab
printf '%s\n' overlay br_netfilter >/etc/modules-load.d/kubernetes.conf
echo net.ipv4.ip_forward=1 >/etc/sysctl.d/kubernetes.conf

write /etc/systemd/network/test.network <<'END'
[Match]
Name=eth0
[Network]
Address=192.0.2.100/24
Gateway=192.0.2.1
LinkLocalAddressing=no
END

write /etc/containerd/config.toml <<'END'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.k8s.io/pause:3.10.1"
cni.bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
END
rm -f /etc/cni/net.d/*
write /etc/cni/net.d/10-bridge.conflist <<'END'
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}
]}
END

# The kubelet's unit and kubeadm's settings for it, which Kubernetes' own packages would bring.
write /usr/lib/systemd/system/kubelet.service <<'END'
[Unit]
After=network.target containerd.service
StartLimitIntervalSec=0
[Service]
ExecStart=/usr/bin/kubelet
Restart=always
RestartSec=10
[Install]
WantedBy=multi-user.target
END
write /usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf <<'END'
[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf"
Environment="KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
END
mkdir -p /etc/kubernetes/manifests

# The test's way in: a script on port 2222, answered with its output and its exit code. Only the test's network namespace can reach it.
write /usr/lib/test-shell <<'END'
script=$(cat)
cd /opt/apilb
HOME=/root bash -euo pipefail -c "$script" 2>&1 </dev/null
printf '\nexit %d' $?
END
write /usr/lib/systemd/system/test-shell.socket <<'END'
[Socket]
ListenStream=2222
Accept=yes
[Install]
WantedBy=sockets.target
END
write /usr/lib/systemd/system/test-shell@.service <<'END'
[Service]
ExecStart=-/bin/bash /usr/lib/test-shell
StandardInput=socket
END

systemctl enable systemd-networkd kubelet test-shell.socket
systemctl mask systemd-networkd-wait-online.service getty.target e2scrub_reap.service timers.target
