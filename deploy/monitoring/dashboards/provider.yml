apiVersion: 1
providers:
  - name: pelton
    type: file
    options: { path: /etc/grafana/provisioning/dashboards }
