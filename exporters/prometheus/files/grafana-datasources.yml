# Not needed if Grafana already knows your Prometheus: the dashboard lets you choose any.
apiVersion: 1
datasources:
  - name: Prometheus for rollwatch
    uid: rollwatch-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 15s
