# Prometheus alerts for grpc-guards. docs/metrics.md describes the metrics; tune the thresholds to your objectives.
groups:
  - name: grpc-guards
    rules:
      - alert: GuardServerRefusingCalls
        expr: |
          sum by (job, rpc_method) (rate(guard_refusals_total{guard_side="server", guard_enforced="true"}[5m]))
            / sum by (job, rpc_method) (rate(rpc_server_call_duration_seconds_count[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} refuses {{ $value | humanizePercentage }} of calls to {{ $labels.rpc_method }}"
          description: Look at the refusals by reason. Add capacity, or find the caller whose load has grown.

      - alert: GuardWouldRefuseCalls
        expr: |
          sum by (job, rpc_method) (rate(guard_refusals_total{guard_side="server", guard_enforced="false"}[5m]))
            / sum by (job, rpc_method) (rate(rpc_server_call_duration_seconds_count[5m])) > 0.01
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.job }} would refuse {{ $value | humanizePercentage }} of calls to {{ $labels.rpc_method }}"
          description: The policy only observes. Raise its limits before enforcing it, unless this load is unwanted.

      # Under Shed a process has a limit only while it is overloaded. With none, it counts as empty.
      - alert: GuardCompartmentFull
        expr: |
          avg by (job, guard_side, guard_compartment) (
            avg_over_time((guard_slots_in_use / guard_slots_limit or 0 * guard_slots_in_use)[5m:1m])
          ) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.guard_compartment }} in {{ $labels.job }} uses {{ $value | humanizePercentage }} of its slots"
          description: Calls are about to queue and be refused. Find what slowed them, or add capacity.

      - alert: GuardWastedWork
        expr: |
          sum by (job, rpc_method) (rate(guard_server_abandoned_time_seconds_total[5m]))
            / sum by (job, rpc_method) (rate(rpc_server_call_duration_seconds_sum[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} spends {{ $value | humanizePercentage }} of its time in {{ $labels.rpc_method }} on callers that left"
          description: The handler is slower than its callers' deadlines. Speed it up, or call deadline.check() between its steps.

      # Half-open counts too: a breaker whose probes keep failing passes through it.
      - alert: GuardBreakerOpen
        expr: max by (job, guard_name, rpc_method) (guard_client_breaker_state{guard_enforced="true"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The breaker of {{ $labels.rpc_method }} in {{ $labels.job }} has not closed"
          description: The backend is failing, or no call has come since to probe it.

      - alert: GuardRetryBudgetSpent
        expr: |
          sum by (job, guard_name, rpc_method) (rate(guard_client_retries_withheld_total{guard_reason="budget"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has no retry budget left for {{ $labels.rpc_method }}"
          description: Too many calls fail for retries to hide. Mend the backend; a larger budget would add to its load.

      - alert: GuardServingFallbacks
        expr: |
          sum by (job, guard_name, rpc_method) (rate(guard_client_fallbacks_total[5m]))
            / sum by (job, guard_name, rpc_method) (rate(rpc_client_call_duration_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls from {{ $labels.job }} to {{ $labels.rpc_method }} get a fallback"
          description: These calls count as OK, so no error rate shows that the backend is failing.

      - alert: GuardClockSkew
        expr: max by (job, guard_name) (abs(guard_client_clock_skew_seconds)) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} and a backend disagree on the time by {{ $value | humanizeDuration }}"
          description: The guard corrects for it after the first answer. Check time synchronisation on both hosts.

      - alert: GuardDeadlinesIgnored
        expr: sum by (job, rpc_method) (rate(guard_server_ignored_deadlines_total[5m])) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.job }} gets unusable absolute deadlines on {{ $labels.rpc_method }}"
          description: A caller sends x-request-deadline in another unit than microseconds, or its clock is far off.
