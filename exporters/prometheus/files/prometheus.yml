# A whole config. To add rollwatch to a Prometheus that you already run, copy the rule file's line and the job.

rule_files:
  - rollwatch.rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  # The rules and the dashboard find the daemons by this name.
  - job_name: rollwatch
    scrape_interval: 15s
    #authorization: {credentials_file: /etc/prometheus/rollwatch.token}
    static_configs:
      - targets: ["127.0.0.1:9466"]
