//! The spans that are current, carried to another task or to a destructor.

#[cfg(feature = "opentelemetry-0_33")]
use opentelemetry::{Context, trace::TraceContextExt};
use tracing::Span;

/// The current `tracing` span and the current OpenTelemetry context.
#[derive(Clone, Debug)]
pub struct Spans {
    span: Span,
    #[cfg(feature = "opentelemetry-0_33")]
    context: Context,
}

impl Spans {
    /// Captures the spans that are current.
    #[must_use]
    pub fn current() -> Self {
        Self {
            span: Span::current(),
            #[cfg(feature = "opentelemetry-0_33")]
            context: Context::current(),
        }
    }

    /// Makes a new span in the current trace. Unlike a child, it does not keep the current one open.
    #[must_use]
    pub fn detached() -> Self {
        let span = tracing::info_span!(target: "tower_deadline", parent: None, "detached");
        span.follows_from(Span::current());
        #[cfg(not(feature = "opentelemetry-0_33"))]
        return Self { span };

        #[cfg(feature = "opentelemetry-0_33")]
        {
            use tracing_opentelemetry::OpenTelemetrySpanExt;

            let get_span_context = |context: &Context| context.span().span_context().clone();
            let mut parent = Context::map_current(get_span_context);
            if !parent.is_valid() {
                // With context activation off, entering a `tracing` span attaches no context.
                parent = get_span_context(&Span::current().context());
            }
            // A sampler takes an invalid parent for one that was not sampled, and drops the span.
            let parent = match parent.is_valid() {
                true => Context::new().with_remote_span_context(parent),
                false => Context::new(),
            };
            let context = match span.set_parent(parent.clone()) {
                Ok(()) => span.context(),
                // No subscriber exports `span`, so native spans become children of the parent.
                Err(_) => parent,
            };
            Self { span, context }
        }
    }

    /// Hides the current spans from work that outlives them.
    pub(crate) fn root() -> Self {
        Self {
            // `tracing` cannot leave a span, only enter another; this level passes most filters.
            span: tracing::error_span!(target: "tower_deadline", parent: None, "root_scope"),
            #[cfg(feature = "opentelemetry-0_33")]
            context: Context::new(),
        }
    }

    /// Captures `span`, which has not been entered.
    #[must_use]
    pub fn of(span: Span) -> Self {
        Self {
            #[cfg(feature = "opentelemetry-0_33")]
            context: tracing_opentelemetry::OpenTelemetrySpanExt::context(&span),
            span,
        }
    }

    /// The `tracing` span.
    #[must_use]
    pub fn span(&self) -> &Span {
        &self.span
    }

    /// The OpenTelemetry context, which holds the innermost span of either kind.
    #[cfg(feature = "opentelemetry-0_33")]
    #[must_use]
    pub fn context_0_33(&self) -> &Context {
        &self.context
    }

    /// Calls `work` with these spans current.
    pub fn in_scope<R>(&self, work: impl FnOnce() -> R) -> R {
        let _span = self.span.enter();
        #[cfg(feature = "opentelemetry-0_33")]
        let _context = self.context.clone().attach();
        work()
    }
}
