# Prometheus alert rules for services that use tower-deadline. `interop-tests/alerts` tests them.
#
# Each needs more than 5% of calls, and more than three calls a minute, for five minutes. So neither
# one bad minute nor a route with hardly any traffic pages anyone.
groups:
  - name: tower-deadline
    rules:
      # An expiry that is only observed has failed no call, and a budget that was spent on arrival
      # is the caller's fault.
      - record: job_route:deadline_expiries:rate5m
        expr: |
          sum by (job, deadline_route) (rate(deadline_cancellations_total{
            cancellation_cause="deadline", cancellation_phase!="arrival", deadline_mode!="observe"
          }[5m]))

      - alert: RequestsExpiring
        expr: |
          (job_route:deadline_expiries:rate5m > 3 / 60)
            / sum by (job, deadline_route) (rate(deadline_requests_total{deadline_mode!="observe"}[5m]))
            > 0.05
        for: 5m
        labels:
          severity: page
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.deadline_route }} on {{ $labels.job }} run out of time"
          description: "Split deadline_cancellations_total by cancellation_phase. If it is outbound, look at the next hop."

      # Any other origin is the budget of the request, which may have been nearly spent already.
      - alert: DependencyTimingOut
        expr: |
          (sum by (job, deadline_target) (rate(deadline_outgoing_calls_total{
            deadline_outcome="expired", deadline_origin="local"
          }[5m])) > 3 / 60)
            / sum by (job, deadline_target) (rate(deadline_outgoing_calls_total[5m]))
            > 0.05
        for: 5m
        labels:
          severity: page
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls from {{ $labels.job }} to {{ $labels.deadline_target }} reach their own limit"
          description: "The dependency is slow or unreachable. A fallback may be hiding this from callers."

      - alert: RequestsRefusedForOverload
        expr: |
          (sum by (job) (rate(deadline_cancellations_total{cancellation_cause="overloaded"}[5m])) > 3 / 60)
            / sum by (job) (rate(deadline_requests_total[5m]))
            > 0.05
        for: 5m
        labels:
          severity: page
        annotations:
          summary: "{{ $labels.job }} refuses {{ $value | humanizePercentage }} of its requests as overloaded"
          description: "Its admission queue is full, or max_handed_off cancelled handlers are still running."
