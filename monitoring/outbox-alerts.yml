# Prometheus rules for the outbox. Every relay reports the whole table, hence max.
groups:
  - name: grpc-guards-outbox
    rules:
      - alert: OutboxBacklogOld
        expr: max by (job, guard_outbox_table) (guard_outbox_age_seconds) > 60
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Events in {{ $labels.guard_outbox_table }} wait over a minute to be sent
          description: "`python -m interceptors.outbox status` shows what is being retried, and why."

      - alert: OutboxDeadLetters
        expr: max by (job, guard_outbox_table) (guard_outbox_dead_letters) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.guard_outbox_table }} holds {{ $value }} dead letters"
          description: "`python -m interceptors.outbox status` gives the reasons. Then `requeue` or `discard` them."

      # The gauges come from the relays, so the rules above are blind when none reports.
      - alert: OutboxSilent
        expr: >-
          max by (job, guard_outbox_table) (max_over_time(guard_outbox_backlog[1d]))
          unless max by (job, guard_outbox_table) (guard_outbox_backlog)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No relay reports on {{ $labels.guard_outbox_table }}
          description: Every relay has stopped, or cannot reach the database.
