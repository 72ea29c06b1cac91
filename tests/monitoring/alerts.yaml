# For `promtool test rules`. In each case n1 is in trouble, and the others are nearly so.
rule_files: [../../integration/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="r", instance="n1"}', values: 1x10 0x30}
      - {series: 'reprise_build_info{job="r", instance="n1", version="1"}', values: 1x10 stale}
      - {series: 'up{job="r", instance="restarted"}', values: 1x25 0x2 1x10}
      - {series: 'reprise_build_info{job="r", instance="restarted", version="1"}', values: 1x25}
      - {series: 'reprise_build_info{job="r", instance="restarted", version="2"}', values: _x28 1x10}
      - {series: 'up{job="other", instance="n1"}', values: 0x40}
    alert_rule_test:
      - {alertname: RepriseAgentDown, eval_time: 14m, exp_alerts: []}
      - alertname: RepriseAgentDown
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: critical, job: r, instance: n1}
            exp_annotations: {summary: "The agent on n1 does not answer, so its jobs may not be saved."}

  - interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="r", instance="n1"}', values: 1 2 3 4 5x10}
      - {series: 'reprise_build_info{job="r", instance="n1"}', values: 1x14}
      - {series: 'process_start_time_seconds{job="r", instance="n2"}', values: 1 2 3 4x11}
      - {series: 'reprise_build_info{job="r", instance="n2"}', values: 1x14}
      - {series: 'process_start_time_seconds{job="other", instance="n1"}', values: 1+1x14}
    alert_rule_test:
      - alertname: RepriseAgentRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, instance: n1}
            exp_annotations: {summary: The agent on n1 has restarted 4 times in 30 minutes.}

  - interval: 1m
    input_series:
      - {series: 'reprise_deadline_misses_total{instance="n1", kind="unsaved"}', values: 0x5 1x90}
      - {series: 'reprise_deadline_misses_total{instance="n2", kind="late"}', values: 0x5 1x90}
      - {series: 'reprise_deadline_misses_total{instance="restarted", kind="unsaved"}', values: 3x5 0x90}
    alert_rule_test:
      - alertname: RepriseDeadlineMissed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, kind: unsaved}
            exp_annotations: {summary: A job on n1 was evicted before it was saved.}
      - {alertname: RepriseDeadlineMissed, eval_time: 70m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'reprise_deadline_margin_seconds_bucket{job="r", le="2.0"}', values: 0x5 3x10}
      - {series: 'reprise_deadline_margin_seconds_bucket{job="r", le="20.0"}', values: 0x5 10x10}
      - {series: 'reprise_deadline_margin_seconds_count{job="r"}', values: 0x5 10x10}
      - {series: 'reprise_deadline_margin_seconds_bucket{job="rare", le="2.0"}', values: 0x5 1x10}
      - {series: 'reprise_deadline_margin_seconds_count{job="rare"}', values: 0x5 10x10}
      - {series: 'reprise_deadline_margin_seconds_bucket{job="few", le="2.0"}', values: 0x5 2x10}
      - {series: 'reprise_deadline_margin_seconds_count{job="few"}', values: 0x5 2x10}
    alert_rule_test:
      - alertname: RepriseMarginThin
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: r}
            exp_annotations: {summary: 30% of evictions were saved with 2 seconds or less to spare.}

  - interval: 1m
    input_series:
      - {series: 'reprise_failures_total{job="r", instance="n1", operation="checkpoint", cause="INTERNAL"}', values: 0x5 4x10}
      - {series: 'reprise_checkpoint_seconds_count{job="r", instance="n1"}', values: 7x15}
      - {series: 'reprise_failures_total{job="r", instance="busy", operation="checkpoint", cause="INTERNAL"}', values: 0x5 4x10}
      - {series: 'reprise_checkpoint_seconds_count{job="r", instance="busy"}', values: 0+1x15}
      - {series: 'reprise_failures_total{job="r", instance="once", operation="checkpoint", cause="INTERNAL"}', values: 0x5 1x10}
      - {series: 'reprise_checkpoint_seconds_count{job="r", instance="once"}', values: 0x15}
      - {series: 'reprise_failures_total{job="r", instance="ended", operation="checkpoint", cause="ABORTED"}', values: 0x5 9x10}
      - {series: 'reprise_checkpoint_seconds_count{job="r", instance="ended"}', values: 0x15}
    alert_rule_test:
      - alertname: RepriseCheckpointsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, instance: n1}
            exp_annotations: {summary: Most checkpoints on n1 fail.}

  - interval: 1m
    input_series:
      - {series: 'reprise_failures_total{job="r", instance="n1", operation="checkpoint", cause="UNAVAILABLE"}', values: 0x2 1x12}
      - {series: 'reprise_failures_total{job="r", instance="n1", operation="restore", cause="UNAVAILABLE"}', values: 0x2 1x12}
      - {series: 'reprise_failures_total{job="r", instance="n2", operation="checkpoint", cause="RESOURCE_EXHAUSTED"}', values: 0x8 1x6}
    alert_rule_test:
      - {alertname: RepriseStoreTrouble, eval_time: 6m, exp_alerts: []}
      - alertname: RepriseStoreTrouble
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job: r}
            exp_annotations: {summary: 2 nodes find a store away or full.}
      - alertname: RepriseRestoreFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, instance: n1, cause: UNAVAILABLE}
            exp_annotations: {summary: A job could not be continued on n1 (UNAVAILABLE).}

  - interval: 1m
    input_series:
      - {series: 'reprise_restore_fallbacks_total{instance="n1"}', values: 0x5 1x10}
      - {series: 'reprise_restore_fallbacks_total{instance="n2"}', values: 4x15}
      - {series: 'reprise_runs_total{instance="n1", ending="wrecked"}', values: 0x5 1x10}
      - {series: 'reprise_runs_total{instance="n2", ending="stopped"}', values: 0+1x15}
      - {series: 'reprise_audit_failures_total{instance="n1"}', values: 0x5 1x10}
      - {series: 'reprise_audit_failures_total{instance="n2"}', values: 4x15}
    alert_rule_test:
      - alertname: RepriseRestoreFellBack
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations: {summary: A job on n1 had to continue from an older checkpoint.}
      - alertname: RepriseJobWrecked
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, ending: wrecked}
            exp_annotations: {summary: A job on n1 had to go back to its last checkpoint.}
      - alertname: RepriseAuditLogUnwritable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations: {summary: The agent on n1 cannot write its audit log.}

  - interval: 1m
    input_series:
      - {series: 'reprise_checkpoint_age_seconds{instance="n1"}', values: 43200+60x30}
      - {series: 'reprise_checkpoint_age_seconds{instance="saved"}', values: 43200+60x10 0+60x20}
    alert_rule_test:
      - alertname: RepriseCheckpointOld
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations: {summary: A job on n1 has run for 12h 30m 0s without a checkpoint.}
