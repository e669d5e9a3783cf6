# No rule depends on the name of the scrape job. Tests: tests/deploy/alerts_test.yml
groups:
  - name: shardplan
    rules:
      - alert: ShardplanDown
        expr: absent(shardplan_build_info)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica answers scrapes, so jobs may be unable to start.

      - alert: ShardplanReplicaDown
        expr: up == 0 and on (job, instance) last_over_time(shardplan_build_info[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is still a target, but no longer answers scrapes."

      - alert: ShardplanRestarting
        expr: resets(shardplan_process_cpu_seconds_total[30m]) >= 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. Was it killed for memory?"

      - alert: ShardplanInternalErrors
        expr: |
          sum by (job) (increase(shardplan_calls_total{code="INTERNAL"}[10m])) > 0
          or sum by (job) (increase(shardplan_failed_batch_items_total{code="INTERNAL"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A request met a bug in the server.

      # Clients retry, so the burst of refusals as a job starts needs nobody's attention.
      - alert: ShardplanOverloaded
        expr: sum by (job, reason) (rate(shardplan_refusals_total[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls keep being refused ({{ $labels.reason }}).

      # A caller whose deadline passes often hangs up before the server notices the time.
      - alert: ShardplanCallersGivingUp
        expr: |
          sum by (job, method) (
            rate(shardplan_calls_total{code=~"CANCELLED|DEADLINE_EXCEEDED"}[5m]))
          / sum by (job, method) (rate(shardplan_calls_total{code!="UNAVAILABLE"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of {{ $labels.method }} calls time out or are cancelled.

      # The median, since a few InferSpmd calls are long searches.
      - alert: ShardplanSlowInference
        expr: |
          histogram_quantile(0.5, sum by (job, instance, le) (
            rate(shardplan_call_duration_seconds_bucket{method="InferSpmd"}[5m]))) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Most InferSpmd calls to {{ $labels.instance }} take over 10 ms.

      - alert: ShardplanMixedVersions
        expr: count by (job) (count by (job, version) (shardplan_build_info)) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A rollout is stuck, and ranks of one job may get different plans.
