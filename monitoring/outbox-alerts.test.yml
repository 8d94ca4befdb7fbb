rule_files: [outbox-alerts.yml]
evaluation_interval: 1m
tests:
  - name: a backlog that stays old alerts once for all relays; a short outage does not
    interval: 1m
    input_series:
      - series: guard_outbox_age_seconds{job="shop", instance="a", guard_outbox_table="guard_outbox"}
        values: 0 60 120 180 0 0+60x15
      - series: guard_outbox_age_seconds{job="shop", instance="b", guard_outbox_table="guard_outbox"}
        values: 0 60 120 180 0 0+60x15
    alert_rule_test:
      - { eval_time: 3m, alertname: OutboxBacklogOld }
      - { eval_time: 9m, alertname: OutboxBacklogOld }
      - eval_time: 13m
        alertname: OutboxBacklogOld
        exp_alerts:
          - exp_labels: { severity: critical, job: shop, guard_outbox_table: guard_outbox }
            exp_annotations:
              summary: Events in guard_outbox wait over a minute to be sent
              description: "`python -m interceptors.outbox status` shows what is being retried, and why."

  - name: dead letters alert until they are dealt with
    interval: 1m
    input_series:
      - series: guard_outbox_dead_letters{job="shop", instance="a", guard_outbox_table="guard_outbox"}
        values: 0 2 2 0
    alert_rule_test:
      - { eval_time: 0m, alertname: OutboxDeadLetters }
      - eval_time: 2m
        alertname: OutboxDeadLetters
        exp_alerts:
          - exp_labels: { severity: warning, job: shop, guard_outbox_table: guard_outbox }
            exp_annotations:
              summary: guard_outbox holds 2 dead letters
              description: "`python -m interceptors.outbox status` gives the reasons. Then `requeue` or `discard` them."
      - { eval_time: 3m, alertname: OutboxDeadLetters }

  - name: silence alerts only when the last relay has gone
    interval: 1m
    input_series:
      - series: guard_outbox_backlog{job="shop", instance="a", guard_outbox_table="guard_outbox"}
        values: 0 0 stale
      - series: guard_outbox_backlog{job="shop", instance="b", guard_outbox_table="guard_outbox"}
        values: 0+0x10 stale
    alert_rule_test:
      - { eval_time: 10m, alertname: OutboxSilent }
      - eval_time: 17m
        alertname: OutboxSilent
        exp_alerts:
          - exp_labels: { severity: critical, job: shop, guard_outbox_table: guard_outbox }
            exp_annotations:
              summary: No relay reports on guard_outbox
              description: Every relay has stopped, or cannot reach the database.
