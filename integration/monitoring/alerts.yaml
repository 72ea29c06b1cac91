# Prometheus rules for Reprise's agents. docs/operations.md says what to do about each.
groups:
  - name: reprise
    rules:
      # By its metrics rather than by `up`, so that the scrape job may have any name.
      - alert: RepriseAgentDown
        expr: >-
          up == 0 and on (job, instance) last_over_time(reprise_build_info[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} does not answer, so its jobs may not be saved.

      - alert: RepriseAgentRestarting
        expr: >-
          changes(process_start_time_seconds[30m]) > 3
          and on (job, instance) last_over_time(reprise_build_info[30m])
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} has restarted {{ $value }} times in 30 minutes.

      - alert: RepriseDeadlineMissed
        expr: increase(reprise_deadline_misses_total{kind="unsaved"}[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: A job on {{ $labels.instance }} was evicted before it was saved.

      - alert: RepriseMarginThin
        expr: >-
          sum by (job) (increase(reprise_deadline_margin_seconds_bucket{le=~"2(.0)?"}[6h]))
          / (sum by (job) (increase(reprise_deadline_margin_seconds_count[6h])) >= 5) > 0.2
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of evictions were saved with 2 seconds or less to spare.

      # ABORTED is a job that ended by itself during its checkpoint.
      - alert: RepriseCheckpointsFailing
        expr: >-
          (sum by (job, instance) (increase(reprise_failures_total{operation="checkpoint", cause!="ABORTED"}[1h])) >= 3)
          > sum by (job, instance) (increase(reprise_checkpoint_seconds_count[1h]))
        labels: {severity: warning}
        annotations:
          summary: Most checkpoints on {{ $labels.instance }} fail.

      - alert: RepriseStoreTrouble
        expr: >-
          count by (job) (sum by (job, instance) (increase(reprise_failures_total{cause=~"UNAVAILABLE|RESOURCE_EXHAUSTED"}[15m])) > 0) >= 2
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes find a store away or full."

      - alert: RepriseRestoreFailed
        expr: >-
          sum by (job, instance, cause) (increase(reprise_failures_total{operation="restore"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A job could not be continued on {{ $labels.instance }} ({{ $labels.cause }}).

      - alert: RepriseRestoreFellBack
        expr: increase(reprise_restore_fallbacks_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A job on {{ $labels.instance }} had to continue from an older checkpoint.

      - alert: RepriseJobWrecked
        expr: increase(reprise_runs_total{ending="wrecked"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A job on {{ $labels.instance }} had to go back to its last checkpoint.

      - alert: RepriseCheckpointOld
        expr: reprise_checkpoint_age_seconds > 12 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            A job on {{ $labels.instance }} has run for {{ $value | humanizeDuration }} without a checkpoint.

      - alert: RepriseAuditLogUnwritable
        expr: increase(reprise_audit_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} cannot write its audit log.
