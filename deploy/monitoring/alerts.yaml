# docs/operations.md has a runbook for each alert.
groups:
# These fire within a minute if xds-server is scraped every 15 s, whatever Prometheus's own evaluation interval is.
- name: apilb-fast
  interval: 10s
  rules:
  - alert: ApilbOutage
    expr: max(apilb_server_healthy{xds_cluster="kube-apiserver"}) == 0
    for: 20s
    labels: {severity: critical}
    annotations: {summary: "No apiserver works. apilb status says why."}
  - alert: ApilbMostServersDown
    expr: >-
      avg(max by (server) (apilb_server_healthy{xds_cluster="kube-apiserver"} unless apilb_server_draining == 1)) < 0.5
      and max(apilb_server_healthy{xds_cluster="kube-apiserver"}) == 1
    for: 20s
    labels: {severity: critical}
    annotations: {summary: "Most of the apiservers that are not drained have failed. apilb status says which, and why."}
  # Each return to health has a time of its own, so this counts even a fall between two scrapes.
  # It adds the fall that still lasts, and takes off the restarts of xds-server, which may also renew that time.
  - alert: ApilbServerFlapping
    expr: >-
      max by (xds_cluster, server) (
        changes((apilb_server_health_changed_timestamp_seconds > 0 and apilb_server_healthy == 1)[15m:10s])
        + (1 - apilb_server_healthy)
        - on (job, instance) group_left () changes(process_start_time_seconds[15m])
      ) >= 3
      unless max by (xds_cluster, server) (max_over_time(apilb_server_draining[15m])) == 1
    labels: {severity: warning}
    annotations: {summary: "{{ $labels.server }} has failed {{ $value }} times in 15 minutes. apilb history says when and why."}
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
  - alert: ApilbServerHalfWorking
    expr: >-
      max by (xds_cluster, server, kind) (apilb_server_problem{kind!~"certificate_expiring|etcd_full"}) == 1
      unless on (xds_cluster, server) apilb_server_draining == 1
    for: 1m
    labels: {severity: warning}
    annotations: {summary: "{{ $labels.server }} has a problem that /readyz does not show: {{ $labels.kind }}. apilb status says what it cannot do."}
  - alert: ApilbEtcdFull
    expr: max by (xds_cluster) (apilb_server_problem{kind="etcd_full"}) == 1
    labels: {severity: critical}
    annotations: {summary: "etcd is out of space, and takes no writes."}
  # xds-server gives a short-lived certificate less notice, so this goes by its finding until the time has passed.
  - alert: ApilbServerCertificateExpiring
    expr: >-
      min by (xds_cluster, server) (apilb_server_certificate_expiry_timestamp_seconds) < time()
      or max by (xds_cluster, server) (apilb_server_problem{kind="certificate_expiring"}) == 1
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "The serving certificate of {{ $labels.server }} is about to expire, or has."}
  # Versions differ in an upgrade, and API groups with them.
  - alert: ApilbServerDiffers
    expr: >-
      (
        max by (xds_cluster, server, kind) (apilb_server_differs{kind!~"version|api_groups"}) == 1
        or max by (xds_cluster, server, kind) (apilb_server_differs{kind="api_groups"}) == 1
        unless on (xds_cluster) apilb_server_differs{kind="version"} == 1
      )
      unless on (xds_cluster, server) apilb_server_draining == 1
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "{{ $labels.server }} differs from the other apiservers in its {{ $labels.kind }}. apilb status says how."}
  # It names no server, since the odd one out changes as an upgrade goes on.
  - alert: ApilbUpgradeUnfinished
    expr: max by (xds_cluster) (apilb_server_differs{kind="version"}) == 1
    for: 24h
    labels: {severity: info}
    annotations: {summary: "The apiservers have run different versions for a day. apilb status -o wide gives each one's."}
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
# Go programs export apilb_client_* too. Only a proxy has apilb_proxy_connections_refused_total.
- name: apilb-proxy
  rules:
  - alert: ApilbProxyDown
    expr: up{job="apilb-proxy"} == 0
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "The proxy {{ $labels.instance }} cannot be scraped. If it is down, its callers reach no apiserver."}
  # An outage is one alert, and not one for each node.
  - alert: ApilbProxyHasNoServer
    expr: >-
      apilb_proxy_connections_refused_total
      unless on (job, instance) apilb_client_server_healthy == 1
      unless on () max(apilb_server_healthy{xds_cluster="kube-apiserver"} * (1 - apilb_server_draining)) == 0
    for: 1m
    labels: {severity: critical}
    annotations: {summary: "The proxy {{ $labels.instance }} finds no healthy apiserver."}
  - alert: ApilbProxyRefusingConnections
    expr: >-
      increase(apilb_proxy_connections_refused_total[3m]) > 0
      and on (job, instance) apilb_client_server_healthy == 1
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "The proxy {{ $labels.instance }} keeps refusing connections, though it has a healthy apiserver. Its log says why."}
  - alert: ApilbProxyDisconnected
    expr: >-
      apilb_client_xds_connected == 0
      and on (job, instance) apilb_proxy_connections_refused_total
      and on () apilb_xds_clients
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "The proxy {{ $labels.instance }} cannot reach xds-server, and learns of no new server and no drain."}
  # One crash leaves a few writes in doubt. Only a steady flow of them needs an operator.
  - alert: ApilbProxyOutcomesUnknown
    expr: >-
      increase(apilb_client_outcomes_unknown_total[5m]) > 0
      and on (job, instance) apilb_proxy_connections_refused_total
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "Writes through the proxy {{ $labels.instance }} keep ending with an unknown outcome."}
