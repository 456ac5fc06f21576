# An entry for Prometheus's scrape_configs, or for the Prometheus Operator's additionalScrapeConfigs.
# It scrapes the proxy on each Node. Prometheus must be allowed to list and watch Nodes.
- job_name: apilb-proxy
  scrape_interval: 30s
  kubernetes_sd_configs:
  - role: node
  relabel_configs:
  # A Node is discovered at its kubelet's port.
  - source_labels: [__address__]
    regex: (.+):\d+
    replacement: $1:7446
    target_label: __address__
