//! Timeouts, retries and hedging from gRPC's service config, by its retry design (gRFC A6).

mod attempt;
mod body;
mod buffer;
mod call;
mod headers;
mod json;
mod method;
mod reconnect;
mod replay;
mod service;
mod source;
mod status;

use std::sync::Arc;

use tower_layer::Layer;

pub use self::{body::ResponseBody, service::Configured};
use self::{buffer::Limits, method::Methods};
use super::{Throttle, throttle::TokenSettings};
use crate::telemetry::retry as telemetry;

/// A gRPC service config, as a layer for any generated tonic client.
///
/// It reads the JSON that Go and Java clients take, and gives each method its `timeout`, its
/// `waitForReady`, and its `retryPolicy` or `hedgingPolicy`. Streaming calls are retried too.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_deadline::config::Error> {
/// use tonic::transport::Channel;
/// use tower_deadline::{Layer, PropagateDeadlineLayer, retry::ServiceConfig};
///
/// let config = ServiceConfig::from_json(
///     r#"{"methodConfig": [{
///         "name": [{"service": "shop.Stock"}],
///         "timeout": "2s",
///         "retryPolicy": {
///             "maxAttempts": 4,
///             "initialBackoff": "0.1s",
///             "maxBackoff": "1s",
///             "backoffMultiplier": 2,
///             "retryableStatusCodes": ["UNAVAILABLE"]
///         }
///     }]}"#,
/// )?;
/// let channel = Channel::from_static("http://127.0.0.1:50051").connect_lazy();
/// let channel = config.layer(PropagateDeadlineLayer.layer(channel)); // for `StockClient::new`
/// # Ok(()) }
/// ```
///
/// Each call of `layer` makes a [throttle](Throttle) and a replay buffer, which the clones
/// of its result share. So layer a channel once, and clone from there.
///
/// Beyond gRPC's rules:
///
/// - No retry, hedge or pushback starts that cannot fit the deadline. The last status is returned
///   at once instead.
/// - A config with no `retryThrottling` gets a [retry budget](Throttle::default).
#[derive(Clone, Debug)]
#[must_use]
pub struct ServiceConfig {
    methods: Arc<Methods>,
    retry_throttling: Option<TokenSettings>,
    has_retry_budget: bool,
    ignored_fields: Vec<String>,
    limits: Limits,
}

impl ServiceConfig {
    /// Reads a service config, and logs a warning for each of its [ignored fields](Self::ignored_fields).
    ///
    /// # Errors
    ///
    /// If `text` is not JSON, or a value breaks gRPC's rules. The error names the field.
    pub fn from_json(text: &str) -> Result<Self, crate::config::Error> {
        let json::Parsed { methods, retry_throttling, ignored_fields } = json::parse(text)?;
        ignored_fields.iter().for_each(|field| telemetry::report_ignored_field(field));
        Ok(Self {
            methods: Arc::new(methods),
            retry_throttling,
            has_retry_budget: true,
            ignored_fields,
            limits: Limits::DEFAULT,
        })
    }

    /// The paths of the fields that have no effect, such as `methodConfig[0].maxRequestMessageBytes`.
    ///
    /// They are the message size limits, which tonic's generated clients set, the fields for load
    /// balancing and health checks, which belong to the channel, and any unknown or misplaced field.
    #[must_use]
    pub fn ignored_fields(&self) -> &[String] {
        &self.ignored_fields
    }

    /// Whether a config with no `retryThrottling` gets a [retry budget](Throttle::default): true unless set.
    ///
    /// Without either, retries are limited only by `maxAttempts` and the deadline, as in Go and Java.
    pub fn retry_budget(mut self, is_enabled: bool) -> Self {
        self.has_retry_budget = is_enabled;
        self
    }

    /// How many bytes of its messages one call may keep for another attempt: 1 MiB unless set.
    ///
    /// A call that sends more goes on, but is not retried or hedged any further.
    pub fn max_buffer_per_call(mut self, bytes: usize) -> Self {
        self.limits.per_call = bytes;
        self
    }

    /// How many bytes all the calls of a channel may keep: 16 MiB unless set.
    ///
    /// Calls of methods with no policy are kept only while less than half of it is in use.
    pub fn max_buffer_per_channel(mut self, bytes: usize) -> Self {
        self.limits.per_channel = bytes;
        self
    }
}

impl<S> Layer<S> for ServiceConfig {
    type Service = Configured<S>;

    fn layer(&self, inner: S) -> Configured<S> {
        let throttle = match self.retry_throttling {
            Some(settings) => Throttle::from_tokens(settings),
            None if self.has_retry_budget => Throttle::default(),
            None => Throttle::unlimited(),
        };
        Configured::new(inner, self.methods.clone(), throttle, self.limits)
    }
}
