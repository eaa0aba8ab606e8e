"""The metrics, and the Prometheus, Alertmanager and Grafana files that use them."""
