# A static pod for each control-plane node. docs/kubeadm.md lists the files that it needs in /etc/kubernetes/apilb.
apiVersion: v1
kind: Pod
metadata:
  name: xds-server
  namespace: kube-system
  labels: {app.kubernetes.io/name: xds-server, app.kubernetes.io/part-of: apilb}
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  # Nothing looks up the class for a static pod, and a graceful shutdown of the node goes by the number.
  priority: 2000001000
  securityContext:
    # Root, to read the keys. It has no capabilities.
    runAsUser: 0
    seccompProfile: {type: RuntimeDefault}
  containers:
  - name: xds-server
    image: ghcr.io/apilb/apilb:v0.1.0
    command: [/usr/local/bin/xds-server]
    args:
    - --kubeconfig=/etc/kubernetes/apilb/xds-server.conf
    - --listen=:18000
    - --advertise-address=$(POD_IP)
    - --node-selector=node-role.kubernetes.io/control-plane
    - --tls-cert-file=/etc/kubernetes/apilb/tls.crt
    - --tls-private-key-file=/etc/kubernetes/apilb/tls.key
    - --client-ca-file=/etc/kubernetes/pki/ca.crt
    - --token-audience=apilb
    - --state-file=/var/lib/apilb/xds-server.json
    - --health-probe-bind-address=127.0.0.1:18001
    - --metrics-bind-address=:18002
    env:
    - name: POD_IP
      valueFrom:
        fieldRef: {fieldPath: status.hostIP}
    ports:
    - {name: xds, containerPort: 18000}
    - {name: probes, containerPort: 18001}
    - {name: metrics, containerPort: 18002}
    livenessProbe:
      httpGet: {host: 127.0.0.1, path: /livez, port: probes}
    readinessProbe:
      httpGet: {host: 127.0.0.1, path: /readyz, port: probes}
    resources:
      requests: {cpu: 50m, memory: 128Mi}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
    - {name: config, mountPath: /etc/kubernetes/apilb, readOnly: true}
    - {name: ca, mountPath: /etc/kubernetes/pki/ca.crt, readOnly: true}
    - {name: state, mountPath: /var/lib/apilb}
  volumes:
  - {name: config, hostPath: {path: /etc/kubernetes/apilb, type: Directory}}
  - {name: ca, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
  - {name: state, hostPath: {path: /var/lib/apilb, type: DirectoryOrCreate}}
