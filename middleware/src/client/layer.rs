//! The client layer.

use std::{sync::Arc, time::Duration};

use tower_layer::Layer;

use super::{
    policy::{MissingDeadline, Settings},
    service::PropagateDeadline,
};
use crate::{
    config::{Callback, Config, HeaderSetting, Reload, Source},
    names::intern,
    report::OutgoingReport,
    wire::TimeoutHeader,
};

/// The layer with no settings. Its methods add them.
#[allow(non_upper_case_globals, reason = "it is used like a unit struct")]
pub const PropagateDeadlineLayer: PropagateDeadlineLayer =
    PropagateDeadlineLayer { config: Config::EMPTY };

/// Stamps what is left of the current deadline on each outgoing call, and enforces it.
///
/// It wraps a tonic `Channel` or any HTTP client service. With the `reqwest` feature it is also a
/// `reqwest_middleware::Middleware`.
///
/// ```
/// use tonic::transport::Channel;
/// use tower_deadline::{Layer, PropagateDeadline, PropagateDeadlineLayer};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let channel = Channel::from_static("http://127.0.0.1:50051").connect_lazy();
/// let channel: PropagateDeadline<Channel> = PropagateDeadlineLayer.layer(channel);
/// # }
/// ```
///
/// A call's deadline is the earliest of the current one less the [reserve](Self::reserve), a
/// timeout header that the request already has, and the [cap](Self::max_timeout). A call that is
/// spent or cancelled is not sent. Otherwise the deadline covers the wait for readiness,
/// connecting, the head and both bodies. A response body keeps it even if the scope that made the
/// call has ended, so open a long-lived stream under no deadline, or under one that suits it.
///
/// A tonic caller gets a `Status`. Any other gets an error in which
/// [`Cancelled::find`](crate::Cancelled::find) finds the cause, and never a synthetic response. If the
/// server's own client disconnects, a handler's call is reset and dropped, and returns no error.
///
/// # Placement
///
/// - Outside any `Buffer`: it reads the scope in `call`, and a buffer's worker has none.
/// - Around a service that is `Clone`. Put a `Buffer` between it and one that is not.
/// - Inside any retry layer, so that each attempt is stamped anew.
/// - The service is always ready, so that the wait for the inner one counts against the budget.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PropagateDeadlineLayer {
    config: Config<Settings>,
}

impl PropagateDeadlineLayer {
    /// Subtracts `reserve` from the current deadline, which leaves time to handle a call that expires.
    pub fn reserve(self, reserve: impl Into<Option<Duration>>) -> Self {
        self.update_settings(|settings| settings.reserve = Some(reserve.into()))
    }

    /// Caps each call, with or without a current deadline. Pass `None` for no cap.
    ///
    /// # Panics
    ///
    /// If `timeout` is zero.
    #[track_caller]
    pub fn max_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        self.update_settings(|settings| settings.max_timeout = Some(timeout.into()))
    }

    /// Names the cap, in its error and in its `deadline.expired` event.
    pub fn label(self, label: impl AsRef<str>) -> Self {
        self.update_settings(|settings| settings.label = Some(intern(label.as_ref())))
    }

    /// Names the service that is called, in the metrics. It is the URL's host or the gRPC service unless set.
    pub fn target(self, target: impl AsRef<str>) -> Self {
        self.update_settings(|settings| settings.target = Some(intern(target.as_ref())))
    }

    /// Writes `header` on every call. Plain HTTP calls then get no `grpc-timeout`, unless
    /// `header` is Envoy's. gRPC and Connect calls always get their own header too.
    pub fn header(self, header: TimeoutHeader) -> Self {
        self.update_settings(|settings| {
            settings.headers.push(HeaderSetting { header, is_enabled: true })
        })
    }

    /// Limits no call, and sends each budget in a header that nothing enforces.
    ///
    /// The deadline of a request in [`Mode::Observe`](crate::config::Mode::Observe) is sent this way
    /// without it, but [`max_timeout`](Self::max_timeout) and local timeouts are then still enforced.
    pub fn observe_only(self, observe_only: bool) -> Self {
        self.update_settings(|settings| settings.observe_only = Some(observe_only))
    }

    /// Sets the action for a call that has no deadline, to find where a deadline is being lost.
    pub fn missing_deadline(self, action: MissingDeadline) -> Self {
        self.update_settings(|settings| settings.missing_deadline = Some(action))
    }

    /// Calls `report` once for each call, when it has ended. It must not block or panic.
    pub fn on_report(self, report: impl Fn(&OutgoingReport) + Send + Sync + 'static) -> Self {
        self.update_settings(|settings| settings.on_report = Some(Callback(Arc::new(report))))
    }

    /// Gives the paths that match `pattern` the settings of `layer`, on top of this one's.
    ///
    /// Patterns are those of [`DeadlineLayer::route`](crate::DeadlineLayer::route).
    ///
    /// # Panics
    ///
    /// If `pattern` is malformed or conflicts with another, or if `layer` has routes of its own or
    /// is reloadable.
    #[track_caller]
    pub fn route(self, pattern: impl Into<String>, layer: Self) -> Self {
        let route = layer.config.into_settings();
        assert!(
            route.routes.is_empty(),
            "PropagateDeadlineLayer: a route cannot have routes of its own"
        );
        self.update_settings(|settings| settings.routes.push((pattern.into(), route)))
    }

    /// Returns this layer, and a handle that replaces its settings while it is in use.
    ///
    /// Any setting that is made after this call panics.
    pub fn reloadable(self) -> (Self, Reload<Self>) {
        let (config, reload) =
            unwrap_config(self.config.into_reloadable(|layer: Self| layer.config));
        (Self { config }, reload)
    }

    #[inline]
    pub(crate) fn policies(&self) -> Source<Settings> {
        unwrap_config(self.config.get_source())
    }

    #[track_caller]
    fn update_settings(self, update: impl FnOnce(&mut Settings)) -> Self {
        // reqwest uses the layer as it is, so an error would otherwise appear only at the first call.
        Self { config: unwrap_config(self.config.update_settings(update).validate_update()) }
    }
}

#[inline]
#[track_caller]
fn unwrap_config<T>(result: Result<T, crate::config::Error>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("PropagateDeadlineLayer: {error}"),
    }
}

/// See the [`config`](crate::config) module.
#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for PropagateDeadlineLayer {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::config::de::parse_config(deserializer).map(|config| Self { config })
    }
}

impl<S: Clone> Layer<S> for PropagateDeadlineLayer {
    type Service = PropagateDeadline<S>;

    #[inline]
    fn layer(&self, inner: S) -> PropagateDeadline<S> {
        PropagateDeadline::new(inner, self.policies())
    }
}
