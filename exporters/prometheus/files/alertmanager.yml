# A whole config. To add rollwatch to an Alertmanager that you already run, copy the inner routes, the inhibit rules
# and the receiver `nobody`.

route:
  receiver: team
  group_by: [alertname, instance]
  # Keep this under the 5 minutes for which the rules hold a closed incident.
  group_wait: 30s
  group_interval: 1m
  repeat_interval: 12h
  routes:
    - matchers: ['alertname = "RollwatchAttended"']
      receiver: nobody
    # One group for each incident, whatever its alert is called and however grave it becomes.
    - matchers: ['alertname =~ "Rollwatch.+"', 'run != ""']
      group_by: [instance, run, incident]

inhibit_rules:
  # A warning that has turned critical must not be announced as resolved.
  - source_matchers: ['alertname =~ "Rollwatch.+"', 'incident != ""', 'severity = "critical"']
    target_matchers: ['alertname =~ "Rollwatch.+"', 'incident != ""', 'severity = "warning"']
    equal: [instance, run, incident]
  # An incident that is acknowledged or muted goes on firing, and nobody is reminded of it.
  - source_matchers: ['alertname = "RollwatchAttended"']
    target_matchers: ['alertname =~ "Rollwatch.+"', 'incident != ""', 'severity != "none"']
    equal: [instance, run, incident]

receivers:
  - name: nobody
  # `rollwatch setup alertmanager --webhook URL` fills this in, for Slack, Discord or a plain webhook.
  - name: team
    webhook_configs: [{"url": "http://127.0.0.1:5001/", "send_resolved": true}]
