# Prometheus's alert rules for Pollux. monitoring.md says how to load them.
groups:
  - name: pollux
    rules:
      - alert: PolluxDown
        expr: up{job=~"pollux.*"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus."
          cure: Look at its console. If it runs, check Prometheus's token and certificate.

      - alert: PolluxRestarted
        expr: pollux_uptime_seconds < 600
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} has restarted."
          cure: Its RAM namespaces are empty, and unsaved changes are gone.

      - alert: PolluxNamespaceNotServed
        # With no namespace served there is no count, so 0 stands in for it.
        expr: >-
          pollux_namespaces - (
            count without (subsystem, nsid) (pollux_namespace_size_bytes) or 0 * pollux_namespaces
          ) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not serve {{ $value }} of its namespaces."
          cure: "`pollux status --check` says which, and why."

      - alert: PolluxDriveUnhealthy
        expr: pollux_drive_healthy == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Drive {{ $labels.serial }} of {{ $labels.instance }} is missing, warns or fails."
          cure: "`pollux status` gives its health."

      - alert: PolluxMediaErrors
        expr: increase(pollux_namespace_media_errors_total[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "A drive of {{ $labels.instance }} failed commands for namespace {{ $labels.nsid }} of {{ $labels.subsystem }}."
          cure: Copy the data off, and replace the drive.

      - alert: PolluxDriveReset
        expr: increase(pollux_drive_resets_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.serial }} of {{ $labels.instance }} was reset."
          cure: "`pollux logs` says why. A slow drive may need a longer `[drives] timeout`."

      - alert: PolluxDriveWorn
        expr: pollux_drive_used_ratio >= 0.9
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.serial }} of {{ $labels.instance }} has used {{ $value | humanizePercentage }} of its rated life."
          cure: Plan to replace it.

      - alert: PolluxAdapterReset
        expr: increase(pollux_adapter_resets_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The RDMA adapter of {{ $labels.instance }} was reset."
          cure: "`pollux logs` says why. RDMA hosts reconnect by themselves."

      - alert: PolluxUnsaved
        expr: pollux_config_unsaved == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A restart of {{ $labels.instance }} would undo changes."
          cure: Apply the configuration again, without `--no-save`.

      - alert: PolluxWrongTokens
        expr: increase(pollux_management_wrong_tokens_total[15m]) > 10
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is getting wrong tokens."
          cure: "`pollux logs` has the senders' addresses."

      - alert: PolluxCrashed
        expr: increase(pollux_boots_total{cause=~"panic|watchdog|failed_boot"}[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has crashed ({{ $labels.cause }})."
          cure: "`pollux status` shows the crash."

      - alert: PolluxCoreFull
        expr: rate(pollux_core_busy_seconds_total[5m]) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Core {{ $labels.core }} of {{ $labels.instance }} is always busy."
          cure: Give hosts more I/O queues, or the machine more cores.
