# A static pod for every node. Put in your own control-plane addresses.
apiVersion: v1
kind: Pod
metadata:
  name: apilb-proxy
  namespace: kube-system
  labels: {app.kubernetes.io/name: apilb-proxy, app.kubernetes.io/part-of: apilb}
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  # Nothing looks up the class for a static pod, and a graceful shutdown of the node goes by the number.
  priority: 2000001000
  securityContext:
    # Root, to read the kubelet's certificate. It has no capabilities.
    runAsUser: 0
    seccompProfile: {type: RuntimeDefault}
  containers:
  - name: proxy
    image: ghcr.io/apilb/apilb:v0.1.0
    command: [/usr/local/bin/apilb-proxy]
    args:
    - --xds-server=192.0.2.11:18000,192.0.2.12:18000,192.0.2.13:18000
    - --apiserver-endpoints=192.0.2.11:6443,192.0.2.12:6443,192.0.2.13:6443
    - --listen=127.0.0.1:7445
    - --id=$(NODE_NAME)
    - --xds-server-name=xds-server.apilb-system.svc
    - --xds-ca-file=/etc/kubernetes/pki/ca.crt
    - --xds-cert-file=/var/lib/kubelet/pki/kubelet-client-current.pem
    - --xds-key-file=/var/lib/kubelet/pki/kubelet-client-current.pem
    - --certificate-authority=/etc/kubernetes/pki/ca.crt
    - --state-file=/var/lib/apilb/proxy.json
    - --metrics-bind-address=:7446
    env:
    - name: NODE_NAME
      valueFrom:
        fieldRef: {fieldPath: spec.nodeName}
    ports:
    - {name: metrics, containerPort: 7446}
    livenessProbe:
      httpGet: {host: 127.0.0.1, path: /livez, port: metrics}
    readinessProbe:
      httpGet: {host: 127.0.0.1, path: /readyz, port: metrics}
    resources:
      requests: {cpu: 20m, memory: 48Mi}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
    - {name: ca, mountPath: /etc/kubernetes/pki/ca.crt, readOnly: true}
    - {name: kubelet, mountPath: /var/lib/kubelet/pki, readOnly: true}
    - {name: state, mountPath: /var/lib/apilb}
  volumes:
  - {name: ca, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
  - {name: kubelet, hostPath: {path: /var/lib/kubelet/pki, type: Directory}}
  - {name: state, hostPath: {path: /var/lib/apilb, type: DirectoryOrCreate}}
