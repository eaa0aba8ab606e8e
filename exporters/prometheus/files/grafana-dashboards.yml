apiVersion: 1
providers:
  - name: rollwatch
    type: file
    options:
      path: /etc/grafana/dashboards/rollwatch
