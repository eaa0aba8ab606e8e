# The daemon decides whether a run is failing. These rules make one alert of each failure, and watch the daemon.

groups:
  - name: rollwatch-runs
    interval: 15s
    rules:
      # An incident's leading rule can change, and to Alertmanager a changed label is a new alert. So this series
      # keeps the rule that it was first seen with, for each severity. Its three parts:
      #   1. stay for 5 minutes after closing, because an alert shorter than group_wait notifies nobody;
      #   2. stay while the daemon cannot say, because silence is no recovery;
      #   3. add the new ones.
      - record: rollwatch:incident
        expr: |
          (rollwatch:incident and ignoring (rule) max_over_time(rollwatch_incident_open[5m]))
          or (rollwatch:incident and on (job, instance) (up == 0 or rollwatch_ready == 0))
          or ignoring (rule) topk without (rule) (1, max_over_time(rollwatch_incident_open[5m]))

      # Those that are acknowledged or muted. Each must stay so for as long as the series above is held.
      - record: rollwatch:incident_quiet
        expr: |
          last_over_time(rollwatch_incident_acknowledged[5m]) == 1
          or last_over_time(rollwatch_incident_muted[5m]) == 1
          or (
            rollwatch:incident_quiet and on (job, instance) (up == 0 or rollwatch_ready == 0)
            unless rollwatch_incident_muted
          )

      # A quiet incident does not begin to fire. One that has fired goes on, since to stop would read as a recovery.
      - record: rollwatch:incident_told
        expr: |
          (rollwatch:incident unless ignoring (rule) rollwatch:incident_quiet)
          or (rollwatch:incident and rollwatch:incident_told)

      # This pages nobody. While it fires, Alertmanager holds back the reminders of its incident.
      - alert: RollwatchAttended
        expr: |
          max without (rule, severity) (rollwatch:incident_told)
          unless ignoring (rule, severity) (rollwatch:incident unless ignoring (rule) rollwatch:incident_quiet)
        labels: {severity: none}
        annotations:
          summary: "An incident of {{ $labels.run }} is acknowledged or muted. It has not recovered."

      # The figures change while an incident lasts, so they are looked up for the description and are in no label.
      - alert: RollwatchDegeneration
        expr: rollwatch:incident_told{rule=~"eos_collapse|length_collapse|truncation|repetition|invalid_outputs"}
        annotations:
          summary: "The answers of {{ $labels.run }} have degenerated ({{ $labels.rule }})."
          description: &evidence >-
            {{- $run := printf "instance=%q,run=%q" $labels.instance $labels.run -}}
            {{- $incident := printf "%s,incident=~%q" $run (or $labels.incident ".+") -}}
            {{- range printf "rollwatch_alert_firing{%s,severity!='info'} == 1" $run | query | sortByLabel "rule" -}}
            {{ .Labels.rule }} is firing. {{ end -}}
            {{- range printf "min(last_over_time(rollwatch_incident_onset_step{%s}[5m]))" $incident | query -}}
            It began at step {{ printf "%.0f" .Value }}. {{ end -}}
            {{- range printf "last_over_time(rollwatch_incident_value{%s}[5m])" $incident | query | sortByLabel "key" -}}
            {{ .Labels.key }} is {{ printf "%.4g" .Value -}}
            {{- $figure := printf "%s,incident=%q,key=%q" $run .Labels.incident .Labels.key -}}
            {{- range printf "last_over_time(rollwatch_incident_value_before{%s}[5m])" $figure | query -}}
            , and was {{ printf "%.4g" .Value }}{{ end }}. {{ end -}}
            {{- range printf "rollwatch_step{%s}" $run | query -}}
            The run has reached step {{ printf "%.0f" .Value }}. {{ end -}}
            The evidence is at {{ with printf "last_over_time(rollwatch_run_info{%s}[1m])" $run | query -}}
            {{ first . | label "url" }}{{ else }}http://{{ $labels.instance }}/{{ end }}

      - alert: RollwatchMissingRewards
        expr: rollwatch:incident_told{rule=~"reward_missing|reward_zero"}
        annotations:
          summary: "The rewards of {{ $labels.run }} are missing or zero ({{ $labels.rule }})."
          description: *evidence

      # The second part is a crash that no scrape saw open, because the run was restarted at once.
      # Only non_finite can lead an incident that holds a crash.
      - alert: RollwatchRunCrashed
        expr: |
          rollwatch:incident_told{rule="crash"}
          or (
            rollwatch_alert_firing{rule="crash"}
            and on (instance, run) time() - rollwatch_last_crash_timestamp_seconds < 600
            unless on (instance, run) max_over_time(rollwatch_incident_open{rule=~"crash|non_finite"}[15m])
            unless on (instance, run) (
              rollwatch_mute_end_timestamp_seconds{rule="*"}
              unless on (instance, run) ALERTS{alertname="RollwatchRunCrashed", incident=""}
            )
          )
        annotations:
          summary: "{{ $labels.run }} has crashed."
          description: *evidence

      - alert: RollwatchIncident
        expr: |
          rollwatch:incident_told{
            rule!~"eos_collapse|length_collapse|truncation|repetition|invalid_outputs|reward_missing|reward_zero|crash"
          }
        annotations:
          summary: "{{ $labels.run }} has an incident ({{ $labels.rule }})."
          description: *evidence

      # An incident closes when its run ends, so one in the last seconds is never scraped. The run's health stays.
      - alert: RollwatchRunEndedBadly
        expr: |
          rollwatch_run_health == 3
          and on (instance, run) rollwatch_run_state{state=~"finished|stopped"}
          and on (instance, run) time() - rollwatch_last_event_timestamp_seconds < 600
          unless on (instance, run) rollwatch_run_health offset 10m == 3
          unless on (instance, run) max_over_time(rollwatch_incident_open{severity="critical"}[15m])
          unless on (instance, run) (
            rollwatch:incident_quiet{severity="critical"}
            unless on (instance, run) ALERTS{alertname="RollwatchRunEndedBadly"}
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has ended with a critical incident open."
          description: *evidence

      - alert: RollwatchJobFailed
        expr: rollwatch_job_last_outcome{outcome="failed", run=""}
        labels: {severity: warning}
        annotations:
          summary: "The job {{ $labels.name }}, which belongs to no run, has failed."
          description: "Its output is at http://{{ $labels.instance }}/api/jobs"

      # A run's job that fails is an incident. One that reaches no verdict is not, and would pass unnoticed.
      - alert: RollwatchJobCouldNotCheck
        expr: |
          (
            rollwatch_job_last_outcome{outcome="could_not_check"}
            unless on (instance, run) rollwatch_mute_end_timestamp_seconds{rule="*"}
          ) or (
            rollwatch_job_last_outcome{outcome="could_not_check"}
            and on (instance, run, name) ALERTS{alertname="RollwatchJobCouldNotCheck"}
          )
        labels: {severity: warning}
        annotations:
          summary: "The job {{ $labels.name }} reached no verdict."
          description: "Its output is at http://{{ $labels.instance }}/api/jobs"

  - name: rollwatch-daemons
    interval: 15s
    rules:
      - alert: RollwatchDown
        expr: up{job="rollwatch"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "rollwatch on {{ $labels.instance }} does not answer, so its runs may be unwatched."
          description: "Check the machine, `systemctl status rollwatch`, and that Prometheus has the right token."

      - alert: RollwatchNotReady
        expr: rollwatch_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "rollwatch on {{ $labels.instance }} cannot save or restore its state."
          description: "Its disk may be full. The reason is at http://{{ $labels.instance }}/readyz"

      - alert: RollwatchFallingBehind
        expr: count without (run) (min_over_time(rollwatch_behind_bytes[5m]) > 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "rollwatch on {{ $labels.instance }} is behind on {{ $value }} of its logs, so alerts come late."
          description: "Give it more CPU, or share the logs among more daemons."

      - alert: RollwatchNotificationsFailing
        expr: |
          time() - rollwatch_outbox_oldest_timestamp_seconds > 600
          or sum without (outcome) (increase(rollwatch_notifications_total{outcome="dropped"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "rollwatch on {{ $labels.instance }} cannot deliver to a webhook."
          description: "`rollwatch notify-test` shows which one, and why."

      - alert: RollwatchReloadFailed
        expr: increase(rollwatch_reload_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "rollwatch on {{ $labels.instance }} refused a new config, and kept the old one."
          description: "Mend it before the next restart. The fault is in `journalctl -u rollwatch`."

      - alert: RollwatchRunsRefused
        expr: rollwatch_runs_refused > 0
        labels: {severity: warning}
        annotations:
          summary: "rollwatch on {{ $labels.instance }} had no room for {{ $value }} of its logs."
          description: "Raise limits.runs or narrow the sources, then restart it."

      - alert: RollwatchSourceUnreadable
        expr: rollwatch_sources_unreadable > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "rollwatch on {{ $labels.instance }} cannot look for logs in {{ $value }} of its sources."
          description: "New runs there go unwatched. `journalctl -u rollwatch` names the source and the cause."

      - alert: RollwatchInternalErrors
        expr: sum without (part) (increase(rollwatch_internal_errors_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "rollwatch on {{ $labels.instance }} has hit a bug, and carried on."
          description: "The traceback is in `journalctl -u rollwatch`."
