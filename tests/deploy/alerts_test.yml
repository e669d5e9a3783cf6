# For `promtool test rules`. Samples are a minute apart: "0+60x30" rises by one a second for 30.
rule_files:
  - ../../docker/prometheus/alerts.yml

tests:
  - name: the service is down only when its last replica is
    interval: 1m
    input_series:
      - {series: 'shardplan_build_info{job="j", instance="a"}', values: 1x4 stale}
      - {series: 'shardplan_build_info{job="j", instance="b"}', values: 1x9 stale}
    alert_rule_test:
      - {alertname: ShardplanDown, eval_time: 9m}
      - {alertname: ShardplanDown, eval_time: 11m}
      - alertname: ShardplanDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica answers scrapes, so jobs may be unable to start.

  - name: a silent replica is down, but neither one that was removed nor another program
    interval: 1m
    input_series:
      - {series: 'shardplan_build_info{job="j", instance="silent"}', values: 1x4 stale}
      - {series: 'up{job="j", instance="silent"}', values: 1x4 0x20}
      - {series: 'shardplan_build_info{job="j", instance="removed"}', values: 1x4 stale}
      - {series: 'up{job="j", instance="removed"}', values: 1x4 0 stale}
      - {series: 'up{job="j", instance="other"}', values: 0x25}
    alert_rule_test:
      - {alertname: ShardplanReplicaDown, eval_time: 9m}
      - alertname: ShardplanReplicaDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: silent}
            exp_annotations:
              summary: silent is still a target, but no longer answers scrapes.

  - name: one restart passes, and two do not
    interval: 1m
    input_series:
      - series: shardplan_process_cpu_seconds_total{job="j", instance="a"}
        values: 1+1x9 1+1x9 1+1x60
    alert_rule_test:
      - {alertname: ShardplanRestarting, eval_time: 19m}
      - alertname: ShardplanRestarting
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a}
            exp_annotations:
              summary: a keeps restarting. Was it killed for memory?
      - {alertname: ShardplanRestarting, eval_time: 50m}

  - name: one internal error counts, in a call or in a batch, and callers' mistakes do not
    interval: 1m
    input_series:
      - {series: 'shardplan_calls_total{job="j", code="INVALID_ARGUMENT"}', values: 0+60x50}
      - {series: 'shardplan_calls_total{job="j", code="INTERNAL"}', values: 0x9 1x40}
      - {series: 'shardplan_failed_batch_items_total{job="j", code="NOT_FOUND"}', values: 0+60x50}
      - {series: 'shardplan_failed_batch_items_total{job="j", code="INTERNAL"}', values: 0x39 1x10}
    alert_rule_test:
      - {alertname: ShardplanInternalErrors, eval_time: 9m}
      - alertname: ShardplanInternalErrors
        eval_time: 11m
        exp_alerts: &internal_error
          - exp_labels: {severity: warning, job: j}
            exp_annotations:
              summary: A request met a bug in the server.
      - {alertname: ShardplanInternalErrors, eval_time: 30m}
      - {alertname: ShardplanInternalErrors, eval_time: 41m, exp_alerts: *internal_error}

  - name: steady refusals are overload, and a burst is not
    interval: 1m
    input_series:
      - {series: 'shardplan_refusals_total{job="j", reason="queue"}', values: 0 5000 9000x20}
      - {series: 'shardplan_refusals_total{job="j", reason="memory"}', values: 0+6x22}
    alert_rule_test:
      - {alertname: ShardplanOverloaded, eval_time: 9m}
      - alertname: ShardplanOverloaded
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, reason: memory}
            exp_annotations:
              summary: Calls keep being refused (memory).

  - name: 6% of admitted plans given up is too many, and 4% of inferences is not
    interval: 1m
    input_series:
      - {series: 'shardplan_calls_total{method="PlanGraph", code="OK"}', values: 0+94x20}
      - {series: 'shardplan_calls_total{method="PlanGraph", code="CANCELLED"}', values: 0+3x20}
      - series: shardplan_calls_total{method="PlanGraph", code="DEADLINE_EXCEEDED"}
        values: 0+3x20
      - {series: 'shardplan_calls_total{method="PlanGraph", code="UNAVAILABLE"}', values: 0+900x20}
      - {series: 'shardplan_calls_total{method="InferSpmd", code="OK"}', values: 0+9600x20}
      - {series: 'shardplan_calls_total{method="InferSpmd", code="CANCELLED"}', values: 0+400x20}
      - {series: 'shardplan_calls_total{method="ListRules", code="CANCELLED"}', values: 0x20}
    alert_rule_test:
      - {alertname: ShardplanCallersGivingUp, eval_time: 9m}
      - alertname: ShardplanCallersGivingUp
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, method: PlanGraph}
            exp_annotations:
              summary: Over 5% of PlanGraph calls time out or are cancelled.

  - name: a is slow in 60% of its inferences; b only in 40%, and in its plans
    interval: 1m
    input_series:
      - series: shardplan_call_duration_seconds_bucket{instance="a", method="InferSpmd", le="0.01"}
        values: 0+40x20
      - series: shardplan_call_duration_seconds_bucket{instance="a", method="InferSpmd", le="1"}
        values: 0+100x20
      - series: shardplan_call_duration_seconds_bucket{instance="a", method="InferSpmd", le="+Inf"}
        values: 0+100x20
      - series: shardplan_call_duration_seconds_bucket{instance="b", method="InferSpmd", le="0.01"}
        values: 0+60x20
      - series: shardplan_call_duration_seconds_bucket{instance="b", method="InferSpmd", le="1"}
        values: 0+100x20
      - series: shardplan_call_duration_seconds_bucket{instance="b", method="InferSpmd", le="+Inf"}
        values: 0+100x20
      - series: shardplan_call_duration_seconds_bucket{instance="b", method="PlanGraph", le="1"}
        values: 0+500x20
      - series: shardplan_call_duration_seconds_bucket{instance="b", method="PlanGraph", le="+Inf"}
        values: 0+500x20
    alert_rule_test:
      - {alertname: ShardplanSlowInference, eval_time: 9m}
      - alertname: ShardplanSlowInference
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Most InferSpmd calls to a take over 10 ms.

  - name: a rollout may mix versions for a while, but not for long
    interval: 1m
    input_series:
      - {series: 'shardplan_build_info{job="done", instance="a", version="1"}', values: 1x9 stale}
      - {series: 'shardplan_build_info{job="done", instance="b", version="2"}', values: 1x40}
      - {series: 'shardplan_build_info{job="done", instance="c", version="2"}', values: 1x40}
      - {series: 'shardplan_build_info{job="stuck", instance="d", version="1"}', values: 1x40}
      - {series: 'shardplan_build_info{job="stuck", instance="e", version="2"}', values: 1x40}
    alert_rule_test:
      - {alertname: ShardplanMixedVersions, eval_time: 9m}
      - alertname: ShardplanMixedVersions
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: stuck}
            exp_annotations:
              summary: A rollout is stuck, and ranks of one job may get different plans.
