# For `promtool test rules`. In each case the job "bad" must alert, but not at once, and "good" must not.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: guard_refusals_total{job="bad", rpc_method="shop.Stock/Get", guard_side="server", guard_enforced="true"}
        values: 0+20x30
      - series: rpc_server_call_duration_seconds_count{job="bad", rpc_method="shop.Stock/Get"}
        values: 0+100x30
      - series: guard_refusals_total{job="good", rpc_method="shop.Stock/Get", guard_side="server", guard_enforced="true"}
        values: 0+4x30
      - series: rpc_server_call_duration_seconds_count{job="good", rpc_method="shop.Stock/Get"}
        values: 0+100x30
      - series: guard_refusals_total{job="good", rpc_method="shop.Stock/Get", guard_side="server", guard_enforced="false"}
        values: 0+50x30
      - series: guard_refusals_total{job="good", rpc_method="shop.Stock/Get", guard_side="client", guard_enforced="true"}
        values: 0+50x30
    alert_rule_test:
      - {eval_time: 1m, alertname: GuardServerRefusingCalls}
      - eval_time: 20m
        alertname: GuardServerRefusingCalls
        exp_alerts:
          - exp_labels: {job: bad, rpc_method: shop.Stock/Get, severity: critical}
            exp_annotations:
              summary: bad refuses 20% of calls to shop.Stock/Get
              description: Look at the refusals by reason. Add capacity, or find the caller whose load has grown.

  - interval: 1m
    input_series:
      - series: guard_refusals_total{job="bad", rpc_method="shop.Stock/Get", guard_side="server", guard_enforced="false"}
        values: 0+2x30
      - series: rpc_server_call_duration_seconds_count{job="bad", rpc_method="shop.Stock/Get"}
        values: 0+100x30
      - series: guard_refusals_total{job="good", rpc_method="shop.Stock/Get", guard_side="server", guard_enforced="false"}
        values: 0+0x30
      - series: rpc_server_call_duration_seconds_count{job="good", rpc_method="shop.Stock/Get"}
        values: 0+100x30
      - series: guard_refusals_total{job="good", rpc_method="shop.Stock/Get", guard_side="server", guard_enforced="true"}
        values: 0+50x30
    alert_rule_test:
      - {eval_time: 1m, alertname: GuardWouldRefuseCalls}
      - eval_time: 20m
        alertname: GuardWouldRefuseCalls
        exp_alerts:
          - exp_labels: {job: bad, rpc_method: shop.Stock/Get, severity: info}
            exp_annotations:
              summary: bad would refuse 2% of calls to shop.Stock/Get
              description: The policy only observes. Raise its limits before enforcing it, unless this load is unwanted.

  - interval: 1m
    input_series:
      - series: guard_slots_in_use{job="bad", guard_side="server", guard_compartment="shop.Stock"}
        values: 8+0x30
      - series: guard_slots_limit{job="bad", guard_side="server", guard_compartment="shop.Stock"}
        values: 8+0x30
      - series: guard_slots_in_use{job="good", guard_side="server", guard_compartment="shop.Stock"}
        values: 7+0x30
      - series: guard_slots_limit{job="good", guard_side="server", guard_compartment="shop.Stock"}
        values: 8+0x30
      # Under Shed: a busy process with no limit beside a limited one, and a limit that comes for one minute in four.
      - series: guard_slots_in_use{job="good", instance="2", guard_side="server", guard_compartment="shop.Stock"}
        values: 500+0x30
      - series: guard_slots_in_use{job="good", guard_side="server", guard_compartment="shop.Orders"}
        values: 8+0x30
      - series: guard_slots_limit{job="good", guard_side="server", guard_compartment="shop.Orders"}
        values: 8 stale _ _ 8 stale _ _ 8 stale _ _ 8 stale _ _ 8 stale _ _ 8 stale
    alert_rule_test:
      - {eval_time: 1m, alertname: GuardCompartmentFull}
      - eval_time: 20m
        alertname: GuardCompartmentFull
        exp_alerts:
          - exp_labels: {job: bad, guard_side: server, guard_compartment: shop.Stock, severity: warning}
            exp_annotations:
              summary: shop.Stock in bad uses 100% of its slots
              description: Calls are about to queue and be refused. Find what slowed them, or add capacity.

  - interval: 1m
    input_series:
      - series: guard_server_abandoned_time_seconds_total{job="bad", rpc_method="shop.Stock/Get"}
        values: 0+25x30
      - series: rpc_server_call_duration_seconds_sum{job="bad", rpc_method="shop.Stock/Get"}
        values: 0+100x30
      - series: guard_server_abandoned_time_seconds_total{job="good", rpc_method="shop.Stock/Get"}
        values: 0+5x30
      - series: rpc_server_call_duration_seconds_sum{job="good", rpc_method="shop.Stock/Get"}
        values: 0+100x30
    alert_rule_test:
      - {eval_time: 1m, alertname: GuardWastedWork}
      - eval_time: 20m
        alertname: GuardWastedWork
        exp_alerts:
          - exp_labels: {job: bad, rpc_method: shop.Stock/Get, severity: warning}
            exp_annotations:
              summary: bad spends 25% of its time in shop.Stock/Get on callers that left
              description: The handler is slower than its callers' deadlines. Speed it up, or call deadline.check() between its steps.

  - interval: 1m
    input_series:
      - series: guard_client_breaker_state{job="bad", rpc_method="shop.Stock/Get", guard_enforced="true"}
        values: 2+0x18 1 2
      - series: guard_client_breaker_state{job="good", rpc_method="shop.Stock/Get", guard_enforced="true"}
        values: 0+0x18 2 2
      - series: guard_client_breaker_state{job="observing", rpc_method="shop.Stock/Get", guard_enforced="false"}
        values: 2+0x20
    alert_rule_test:
      - {eval_time: 1m, alertname: GuardBreakerOpen}
      - eval_time: 20m
        alertname: GuardBreakerOpen
        exp_alerts:
          - exp_labels: {job: bad, rpc_method: shop.Stock/Get, severity: critical}
            exp_annotations:
              summary: The breaker of shop.Stock/Get in bad has not closed
              description: The backend is failing, or no call has come since to probe it.

  - interval: 1m
    input_series:
      - series: guard_client_retries_withheld_total{job="bad", rpc_method="shop.Stock/Get", guard_reason="budget"}
        values: 0+5x30
      - series: guard_client_retries_withheld_total{job="good", rpc_method="shop.Stock/Get", guard_reason="attempts"}
        values: 0+5x30
      - series: guard_client_retries_withheld_total{job="good", rpc_method="shop.Stock/Get", guard_reason="budget"}
        values: 0 5+0x30
    alert_rule_test:
      - {eval_time: 1m, alertname: GuardRetryBudgetSpent}
      - eval_time: 20m
        alertname: GuardRetryBudgetSpent
        exp_alerts:
          - exp_labels: {job: bad, rpc_method: shop.Stock/Get, severity: warning}
            exp_annotations:
              summary: bad has no retry budget left for shop.Stock/Get
              description: Too many calls fail for retries to hide. Mend the backend; a larger budget would add to its load.

  - interval: 1m
    input_series:
      - series: guard_client_fallbacks_total{job="bad", rpc_method="shop.Stock/Get"}
        values: 0+50x30
      - series: rpc_client_call_duration_seconds_count{job="bad", rpc_method="shop.Stock/Get"}
        values: 0+100x30
      - series: guard_client_fallbacks_total{job="good", rpc_method="shop.Stock/Get"}
        values: 0+1x30
      - series: rpc_client_call_duration_seconds_count{job="good", rpc_method="shop.Stock/Get"}
        values: 0+100x30
    alert_rule_test:
      - {eval_time: 1m, alertname: GuardServingFallbacks}
      - eval_time: 20m
        alertname: GuardServingFallbacks
        exp_alerts:
          - exp_labels: {job: bad, rpc_method: shop.Stock/Get, severity: warning}
            exp_annotations:
              summary: 50% of calls from bad to shop.Stock/Get get a fallback
              description: These calls count as OK, so no error rate shows that the backend is failing.

  - interval: 1m
    input_series:
      - series: guard_client_clock_skew_seconds{job="bad", guard_name="stock"}
        values: -2+0x30
      - series: guard_client_clock_skew_seconds{job="good", guard_name="stock"}
        values: 0.1+0x30
    alert_rule_test:
      - {eval_time: 1m, alertname: GuardClockSkew}
      - eval_time: 20m
        alertname: GuardClockSkew
        exp_alerts:
          - exp_labels: {job: bad, guard_name: stock, severity: warning}
            exp_annotations:
              summary: bad and a backend disagree on the time by 2s
              description: The guard corrects for it after the first answer. Check time synchronisation on both hosts.

  - interval: 1m
    input_series:
      - series: guard_server_ignored_deadlines_total{job="bad", rpc_method="shop.Stock/Get"}
        values: 0+1x30
      - series: guard_server_ignored_deadlines_total{job="good", rpc_method="shop.Stock/Get"}
        values: 3+0x30
    alert_rule_test:
      - {eval_time: 1m, alertname: GuardDeadlinesIgnored}
      - eval_time: 20m
        alertname: GuardDeadlinesIgnored
        exp_alerts:
          - exp_labels: {job: bad, rpc_method: shop.Stock/Get, severity: info}
            exp_annotations:
              summary: bad gets unusable absolute deadlines on shop.Stock/Get
              description: A caller sends x-request-deadline in another unit than microseconds, or its clock is far off.
