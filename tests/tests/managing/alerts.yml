# For `promtool test rules`. A series has a value for each minute. A check that expects no samples
# says that no alert fires then.
rule_files: [../../../docs/guide/alerts.yml]

tests:
  - name: an appliance is down after a minute, and other jobs do not count
    input_series:
      - { series: 'up{job="pollux",instance="a"}', values: 1x4 0x5 }
      - { series: 'up{job="node",instance="b"}', values: 0x10 }
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 5m
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="PolluxDown",instance="a"}', value: 1 }

  - name: a restart shows for ten minutes
    input_series:
      - { series: 'pollux_uptime_seconds{instance="a"}', values: 9000 30+60x15 }
    promql_expr_test:
      - expr: *firing
        eval_time: 0m
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - { labels: '{alertname="PolluxRestarted",instance="a"}', value: 1 }
      - expr: *firing
        eval_time: 11m

  - name: some or all namespaces are not served
    input_series:
      - { series: 'pollux_namespaces{instance="a"}', values: 2x5 }
      - { series: 'pollux_namespace_size_bytes{instance="a",subsystem="s",nsid="1"}', values: 4096x5 }
      - { series: 'pollux_namespaces{instance="b"}', values: 1x5 }
      - { series: 'pollux_namespaces{instance="whole"}', values: 1x5 }
      - { series: 'pollux_namespace_size_bytes{instance="whole",subsystem="s",nsid="1"}', values: 4096x5 }
      - { series: 'pollux_namespaces{instance="empty"}', values: 0x5 }
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="PolluxNamespaceNotServed",instance="a"}', value: 1 }
          - { labels: '{alertname="PolluxNamespaceNotServed",instance="b"}', value: 1 }

  - name: a missing drive is unhealthy, and one that is soon back is not
    input_series:
      - { series: 'pollux_drive_healthy{instance="a",drive="missing",serial="S1"}', values: 0x5 }
      - { series: 'pollux_drive_healthy{instance="b",drive="0",serial="S2"}', values: 1 1 0 1x3 }
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="PolluxDriveUnhealthy",instance="a"}', value: 1 }

  - name: one error or reset shows for a quarter of an hour, and a restart is none
    input_series:
      - { series: 'pollux_namespace_media_errors_total{instance="a",subsystem="s",nsid="1"}', values: 0x4 1x25 }
      - { series: 'pollux_drive_resets_total{instance="a",drive="0",serial="S1"}', values: 0x4 1x25 }
      - { series: 'pollux_adapter_resets_total{instance="a"}', values: 0x4 1x25 }
      - { series: 'pollux_adapter_resets_total{instance="b"}', values: 3x4 0x25 }
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="PolluxMediaErrors",instance="a"}', value: 1 }
          - { labels: '{alertname="PolluxDriveReset",instance="a"}', value: 1 }
          - { labels: '{alertname="PolluxAdapterReset",instance="a"}', value: 1 }
      - expr: *firing
        eval_time: 21m

  - name: a drive is worn at nine tenths
    input_series:
      - { series: 'pollux_drive_used_ratio{instance="a",drive="0",serial="S1"}', values: 0.89 0.9 }
    promql_expr_test:
      - expr: *firing
        eval_time: 0m
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - { labels: '{alertname="PolluxDriveWorn",instance="a"}', value: 1 }

  - name: a change may be unsaved for a quarter of an hour
    input_series:
      - { series: 'pollux_config_unsaved{instance="a"}', values: 1x20 }
      - { series: 'pollux_config_unsaved{instance="b"}', values: 0x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="PolluxUnsaved",instance="a"}', value: 1 }

  - name: guessing is not a slip of the hand
    input_series:
      - { series: 'pollux_management_wrong_tokens_total{instance="a"}', values: 0+5x10 }
      - { series: 'pollux_management_wrong_tokens_total{instance="b"}', values: 0 3x9 }
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="PolluxWrongTokens",instance="a"}', value: 1 }

  - name: a core is full when it stays busy
    input_series:
      - { series: 'pollux_core_busy_seconds_total{instance="a",core="0"}', values: 0+59x30 }
      - { series: 'pollux_core_busy_seconds_total{instance="b",core="0"}', values: 0+40x30 }
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="PolluxCoreFull",instance="a"}', value: 1 }

  - name: a crash is not a reboot
    input_series:
      - { series: 'pollux_boots_total{instance="a",cause="panic"}', values: 0x4 1x5 }
      - { series: 'pollux_boots_total{instance="b",cause="reboot"}', values: 0x4 1x5 }
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="PolluxCrashed",instance="a"}', value: 1 }
