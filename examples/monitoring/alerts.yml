# Prometheus alert rules for Paddock. They expect the scrape job to be named "paddock".
groups:
  - name: paddock
    rules:
      - alert: PaddockUnreachable
        expr: up{job="paddock"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The launcher at {{ $labels.instance }} does not answer."

      - alert: PaddockNoReplicaReady
        expr: max by (instance) (paddock:replica_ready) == 0 unless on (instance) paddock:cluster_state{state="starting"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no replica that takes requests. `paddock status` gives the cause."

      - alert: PaddockRequestsFailing
        expr: increase(paddock:requests_total{outcome="failed"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Clients of {{ $labels.instance }} got errors in the last 5 minutes."

      # The share of requests for an answer that the server turned away or failed. A client's own errors do not count.
      - alert: PaddockLowAvailability
        expr: |
          sum by (instance) (rate(paddock:http_responses_total{route=~".*/completions|/v1/responses|/v1/messages|other", status=~"429|5.."}[5m]))
            / sum by (instance) (rate(paddock:http_responses_total{route=~".*/completions|/v1/responses|/v1/messages|other", status=~"200|429|5.."}[5m]))
            > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses or fails {{ $value | humanizePercentage }} of requests. `paddock logs` has the causes."

      - alert: PaddockDegraded
        expr: paddock:cluster_state{state="degraded"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A process of {{ $labels.instance }} has not come back. `paddock restart` revives one that was given up."

      - alert: PaddockProcessesKeepDying
        expr: sum by (instance) (increase(paddock:events_total{kind=~"died|hung"}[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Processes of {{ $labels.instance }} keep dying or hanging. `paddock logs` has their last lines."

      # The requests that it cuts off are in no counter, so PaddockRequestsFailing misses them.
      - alert: PaddockFrontEndRestarted
        expr: increase(paddock:frontend_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A front end of {{ $labels.instance }} has died or hung, which closed its clients' connections. `paddock status` gives the cause."

      - alert: PaddockControllerKeepsRestarting
        expr: increase(paddock:controller_restarts_total[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The controller of {{ $labels.instance }} keeps restarting, and each time all streams pause. `paddock logs controller` has the causes."

      - alert: PaddockHostLost
        expr: paddock:missing_replicas > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost a host, and {{ $value }} replica(s) wait for `paddock join`."

      # A host that joined late brought replicas beyond the wanted number, so none is missing once it is lost.
      - alert: PaddockExtraHostLost
        expr: |
          paddock:hosts < max_over_time(paddock:hosts[1h])
            and on (instance) increase(paddock:events_total{kind="lost"}[1h]) > 0
            unless on (instance) paddock:missing_replicas > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost a host, and serves on without it. `paddock join` brings it back."

      - alert: PaddockStoreDown
        expr: paddock:store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} role on {{ $labels.node }} cannot reach the attention store, and computes prompts again."

      - alert: PaddockKVLinkBlocked
        expr: paddock:kv_links_blocked > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} role on {{ $labels.node }} gets no KV from another host, and computes prompts again."

      - alert: PaddockRequestsWaiting
        expr: paddock:cluster_requests_waiting > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has had a queue for 10 minutes. `paddock scale` adds replicas."

      - alert: PaddockPoolTooSmall
        expr: rate(paddock:preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} keeps preempting requests. Raise --gpu-memory-utilization, or lower --max-num-seqs."

      - alert: PaddockSlowFirstToken
        expr: histogram_quantile(0.9, sum by (instance, le) (rate(paddock:time_to_first_token_seconds_bucket[5m]))) > 8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in ten waits over 8 s for its first token at {{ $labels.instance }}."
