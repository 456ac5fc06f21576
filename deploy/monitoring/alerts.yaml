groups:
- name: apilb
  rules:
  - alert: ApilbServerUnhealthy
    expr: max by (xds_cluster, server) (apilb_server_healthy) == 0
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "{{ $labels.server }} fails its probes. apilb status says why."}
  - alert: ApilbNoSpareServer
    expr: max(sum by (instance) (apilb_server_healthy{xds_cluster="kube-apiserver"} * (1 - apilb_server_draining))) < 2
    for: 10m
    labels: {severity: critical}
    annotations: {summary: "Fewer than two apiservers can take load, so the next failure is an outage."}
  - alert: ApilbReplicasDisagree
    expr: max by (xds_cluster, server) (apilb_server_healthy) != min by (xds_cluster, server) (apilb_server_healthy)
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "Some xds-server replicas cannot reach {{ $labels.server }}."}
  - alert: ApilbControlPlaneDown
    expr: absent(apilb_xds_clients)
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "No xds-server is running. Clients still fail over, but learn of no new server and no drain."}
  - alert: ApilbPolicyInvalid
    expr: min(apilb_policy_valid) == 0
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "The policy ConfigMap is invalid or unreadable, and the last good one is in force."}
  - alert: ApilbUpdatesRejected
    expr: sum(increase(apilb_xds_nacks_total[15m])) > 0
    labels: {severity: warning}
    annotations: {summary: "A client rejects what xds-server sends. apilb status names it."}
  - alert: ApilbClientsRefused
    expr: sum(increase(apilb_xds_refusals_total[15m])) > 0
    labels: {severity: warning}
    annotations: {summary: "xds-server refuses streams that pass its limits."}
  - alert: ApilbWriteBackStandingBack
    expr: max(apilb_write_endpoints_standing_back) == 1
    labels: {severity: warning}
    annotations: {summary: "An apiserver reconciles the kubernetes Service too, so write-back has stopped."}
