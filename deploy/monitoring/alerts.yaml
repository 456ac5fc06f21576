# docs/operations.md has a runbook for each alert.
groups:
- name: apilb
  rules:
  - alert: ApilbServerLost
    expr: min by (xds_cluster, server) (apilb_server_lost) == 1 unless max by (xds_cluster, server) (apilb_server_draining) == 1
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "{{ $labels.server }} has stopped, and was not drained. apilb history says when and why."}
  - alert: ApilbServerUnhealthy
    expr: >-
      max by (xds_cluster, server) (apilb_server_healthy) == 0
      unless max by (xds_cluster, server) (apilb_server_draining) == 1
      unless min by (xds_cluster, server) (apilb_server_lost) == 1
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "{{ $labels.server }} fails its probes. apilb status says why."}
  - alert: ApilbServerLeftDrained
    expr: max by (xds_cluster, server) (apilb_server_draining) == 1
    for: 6h
    labels: {severity: warning}
    annotations: {summary: "{{ $labels.server }} has been drained for hours, and its health raises no alert."}
  - alert: ApilbNoSpareServer
    expr: max(sum by (instance) (apilb_server_healthy{xds_cluster="kube-apiserver"} * (1 - apilb_server_draining))) < 2
    for: 10m
    labels: {severity: critical}
    annotations: {summary: "Fewer than two apiservers can take load, so the next failure is an outage."}
  - alert: ApilbReplicasDisagree
    expr: >-
      max by (xds_cluster, server) (apilb_server_healthy) != min by (xds_cluster, server) (apilb_server_healthy)
      unless max by (xds_cluster, server) (apilb_server_draining) == 1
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
    annotations: {summary: "xds-server refuses clients that pass its limits. Its log names them."}
  - alert: ApilbWriteBackStandingBack
    expr: max(apilb_write_endpoints_standing_back) == 1
    labels: {severity: warning}
    annotations: {summary: "An apiserver reconciles the kubernetes Service too, so write-back has stopped."}
  - alert: ApilbCertificateExpiring
    expr: apilb_certificate_expiry_timestamp_seconds - time() < 7 * 24 * 3600
    for: 1h
    labels: {severity: warning}
    annotations: {summary: "The {{ $labels.certificate }} certificate of xds-server {{ $labels.instance }} expires within a week."}
