//! The name, unit and description of every metric.

#![allow(dead_code, reason = "which of these are used depends on the features")]

pub(super) type Labels<'a> = &'a [(&'static str, &'static str)];

pub(super) struct Definition {
    pub(super) name: &'static str,
    /// What OpenTelemetry's naming rules make of `name` in Prometheus. The `metrics` crate gets
    /// this, so that one set of alert rules fits both.
    pub(super) prometheus_name: &'static str,
    pub(super) unit: &'static str,
    pub(super) description: &'static str,
}

macro_rules! instruments {
    ($kind:ident { $($variant:ident: $name:literal, $prometheus_name:literal, $unit:literal, $description:literal;)* }) => {
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub(super) enum $kind {
            $($variant,)*
        }

        impl $kind {
            pub(super) const ALL: &[Self] = &[$(Self::$variant,)*];

            pub(super) fn definition(self) -> Definition {
                match self {
                    $(Self::$variant => Definition {
                        name: $name,
                        prometheus_name: $prometheus_name,
                        unit: $unit,
                        description: $description,
                    },)*
                }
            }
        }
    };
}

instruments!(Counter {
    Requests: "deadline.requests", "deadline_requests_total", "{request}",
        "Requests that were answered or whose caller left";
    Cancellations: "deadline.cancellations", "deadline_cancellations_total", "{request}",
        "Requests that were cancelled";
    Outgoing: "deadline.outgoing.calls", "deadline_outgoing_calls_total", "{call}",
        "Outgoing calls that have ended";
    Finalizers: "deadline.scope.finalizers", "deadline_scope_finalizers_total", "{finalizer}",
        "Finalizers that came due";
    Wedged: "deadline.abandoned.refusals", "deadline_abandoned_refusals_total", "{call}",
        "Calls refused by a wedged label";
    SharedCalls: "deadline.shared.calls", "deadline_shared_calls_total", "{call}",
        "Calls that started or joined a shared job";
    Retries: "deadline.retry.decisions", "deadline_retry_decisions_total", "{decision}",
        "Retries started, and given up";
    Refusals: "deadline.admission.refusals", "deadline_admission_refusals_total", "{call}",
        "Calls that admission turned away";
});

instruments!(Histogram {
    Budget: "deadline.budget", "deadline_budget_seconds", "s",
        "The budget of a request at admission";
    BudgetUsed: "deadline.budget.used", "deadline_budget_used", "{budget}",
        "The share of its budget that a request used";
    Overrun: "deadline.overrun", "deadline_overrun_seconds", "s",
        "How long a request's work ran past its deadline";
});

instruments!(Level {
    Abandoned: "deadline.abandoned.active", "deadline_abandoned_active", "{thread}",
        "Blocking work whose caller has left";
    Queued: "deadline.admission.queued", "deadline_admission_queued", "{call}",
        "Calls waiting for admission";
    Limit: "deadline.admission.limit", "deadline_admission_limit", "{call}",
        "Calls that adaptive admission lets run at once";
});
