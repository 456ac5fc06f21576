apiVersion: apps/v1
kind: Deployment
metadata:
  name: xds-server
  namespace: apilb-system
  labels:
    app.kubernetes.io/name: xds-server
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: xds-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: xds-server}
    spec:
      serviceAccountName: xds-server
      priorityClassName: system-cluster-critical
      affinity:
        nodeAffinity:
          # Not required, since a managed cluster has no such nodes.
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            preference:
              matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
      tolerations:
      - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {app.kubernetes.io/name: xds-server}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: xds-server
        image: ghcr.io/apilb/apilb:v0.1.0
        command: [/usr/local/bin/xds-server]
        args:
        - --listen=:18000
        - --advertise-address=$(POD_IP)
        - --namespace=apilb-system
        - --node-selector=node-role.kubernetes.io/control-plane
        - --tls-cert-file=/etc/apilb/tls/tls.crt
        - --tls-private-key-file=/etc/apilb/tls/tls.key
        - --token-audience=apilb
        - --state-file=/var/lib/apilb/state.json
        - --health-probe-bind-address=:18001
        - --metrics-bind-address=:18002
        - --shutdown-delay-duration=2s
        - --logging-format=json
        env:
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        ports:
        - {name: xds, containerPort: 18000}
        - {name: probes, containerPort: 18001}
        - {name: metrics, containerPort: 18002}
        livenessProbe:
          httpGet: {path: /livez, port: probes}
        readinessProbe:
          httpGet: {path: /readyz, port: probes}
          periodSeconds: 2
        resources:
          requests: {cpu: 50m, memory: 128Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: tls, mountPath: /etc/apilb/tls, readOnly: true}
        - {name: state, mountPath: /var/lib/apilb}
      volumes:
      - name: tls
        secret:
          secretName: xds-server-tls
      - name: state
        emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: xds-server
  namespace: apilb-system
  labels:
    app.kubernetes.io/name: xds-server
spec:
  selector: {app.kubernetes.io/name: xds-server}
  ports:
  - {name: xds, port: 18000, targetPort: xds}
  - {name: metrics, port: 18002, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: xds-server
  namespace: apilb-system
  labels:
    app.kubernetes.io/name: xds-server
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: xds-server}
