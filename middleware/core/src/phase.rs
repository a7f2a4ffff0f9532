//! The stages of a request at which a cancellation can find it.

/// What a request was doing when it was cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// It had only just arrived.
    Arrival,
    /// It was waiting for its turn.
    Queue,
    /// Its handler was running.
    Handler,
    /// Its handler was reading the request's body.
    RequestBody,
    /// Its response was being streamed.
    ResponseBody,
    /// It was waiting for an outgoing call.
    Outbound,
}

impl Phase {
    /// Every phase, in the order of the enum.
    pub const ALL: &[Self] = &[
        Self::Arrival,
        Self::Queue,
        Self::Handler,
        Self::RequestBody,
        Self::ResponseBody,
        Self::Outbound,
    ];

    /// The value of the `cancellation.phase` attribute.
    #[must_use]
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Arrival => "arrival",
            Self::Queue => "queue",
            Self::Handler => "handler",
            Self::RequestBody => "request_body",
            Self::ResponseBody => "response_body",
            Self::Outbound => "outbound",
        }
    }
}
