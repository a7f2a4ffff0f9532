//! The server layer and its settings.

use std::{sync::Arc, time::Duration};

use http::{StatusCode, request::Parts};
use tower_deadline_core::Tracker;
use tower_layer::Layer;

use super::{policy::Settings, service::DeadlineService};
use crate::{
    config::{Callback, Config, HeaderSetting, Mode, Reload},
    names::intern,
    report::RequestReport,
    wire::TimeoutHeader,
};

/// The layer with no settings. Its methods add them.
#[allow(non_upper_case_globals, reason = "it is used like a unit struct")]
pub const DeadlineLayer: DeadlineLayer = DeadlineLayer { config: Config::EMPTY };

/// Reads a request's deadline, makes it current for the handler, and enforces it.
///
/// It is a type and a constant of that type, so it is used bare or with settings:
///
/// ```
/// use std::time::Duration;
/// use tower_deadline::DeadlineLayer;
///
/// let server = tonic::transport::Server::builder().layer(DeadlineLayer);
///
/// let router: axum::Router = axum::Router::new().layer(
///     DeadlineLayer
///         .default_timeout(Duration::from_secs(30))
///         .route("/reports/{id}", DeadlineLayer.default_timeout(Duration::from_secs(120))),
/// );
/// ```
///
/// The budget is the shortest value of `grpc-timeout`, `connect-timeout-ms` and any
/// [other header](Self::header). A spent or malformed one is refused without calling the handler.
/// When the deadline passes, the handler is cancelled as by [`timeout`](crate::timeout), and the
/// caller is answered in its own protocol. The deadline covers the response body too.
///
/// A disconnect drops the handler without another poll, unless it is waiting in
/// [`until_cancelled`](crate::until_cancelled) or [`cancelled`](crate::cancelled), or has a shield or a
/// [grace](Self::grace). A handler that is still in a shield or its grace finishes on a task of its own.
///
/// Each setting that is a limit takes `None` to turn it off.
///
/// # Placement
///
/// - Inside the layer that makes the request's span, whose attributes it writes.
/// - Outside any queue or concurrency limit, so that waiting there counts. To that end the service
///   is always ready, and a load shedder belongs inside it.
/// - Around a service that is `Clone`. Put a `Buffer` between it and one that is not, such as
///   tower's `RateLimit`.
/// - A second `DeadlineLayer` on the same request only narrows the deadline, by its limits and by a
///   larger [`reserve`](Self::reserve). The first layer answers, drops the handler and reports.
///
/// # Panics
///
/// [`Layer::layer`] panics, with a message that names the settings, if they contradict each other.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeadlineLayer {
    config: Config<Settings>,
}

impl DeadlineLayer {
    /// Sets the budget of a request that has no timeout header. Pass `None` to turn the server's default off
    /// for a route.
    ///
    /// It runs until the response head and is then cleared, so event streams and downloads outlive it.
    /// It is cleared from outgoing calls that are still streaming too, here and at a next hop that has
    /// this layer. Any other peer enforces the budget that it was sent.
    pub fn default_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        self.update_settings(|settings| settings.default_timeout = Some(timeout.into()))
    }

    /// Caps every request's budget, body included. Pass `None` to turn the server's cap off for a route.
    pub fn max_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        self.update_settings(|settings| settings.max_timeout = Some(timeout.into()))
    }

    /// Cancels the handler this much early, so that a partial result or the error reaches the caller.
    pub fn reserve(self, reserve: impl Into<Option<Duration>>) -> Self {
        self.update_settings(|settings| settings.reserve = Some(reserve.into()))
    }

    /// Keeps polling a cancelled handler for this long. The caller is still answered on time.
    ///
    /// With a grace, a disconnect fails the handler's waits as an expiry does. A response body has
    /// no grace: it is dropped as soon as it is cancelled.
    pub fn grace(self, grace: impl Into<Option<Duration>>) -> Self {
        self.update_settings(|settings| settings.grace = Some(grace.into()))
    }

    /// Refuses, as expired, a request whose remaining budget is below `budget`.
    pub fn min_budget(self, budget: impl Into<Option<Duration>>) -> Self {
        self.update_settings(|settings| settings.min_budget = Some(budget.into()))
    }

    /// Names the deadline, in errors, in events and as `deadline.label`.
    pub fn label(self, label: impl AsRef<str>) -> Self {
        self.update_settings(|settings| settings.label = Some(intern(label.as_ref())))
    }

    /// Also reads `header`. A route reads its own headers, and the server's that have other names.
    pub fn header(self, header: TimeoutHeader) -> Self {
        self.update_settings(|settings| {
            settings.headers.push(HeaderSetting { header, is_enabled: true })
        })
    }

    /// Reads timeout headers only from requests that `is_trusted` accepts.
    ///
    /// The rest count as having sent none, and are never told any service's [name](Self::name).
    /// A tonic server's own timer still enforces a `grpc-timeout` that it can parse.
    pub fn trust(self, is_trusted: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.update_settings(|settings| settings.trust = Some(Callback(Arc::new(is_trusted))))
    }

    /// Sets the status of an expired plain HTTP request, in place of 504.
    pub fn http_status(self, status: StatusCode) -> Self {
        self.update_settings(|settings| settings.http_status = Some(status))
    }

    /// Sets how far deadlines are acted on, for a gradual rollout. It is [`Mode::Enforce`] unless set.
    ///
    /// In every mode, the limits that the handler's own code sets stay in force, and a tonic
    /// server's own timer enforces `grpc-timeout`.
    pub fn mode(self, mode: Mode) -> Self {
        self.update_settings(|settings| settings.mode = Some(mode))
    }

    /// Applies the [mode](Self::mode) to this share of requests, from 0 to 1, drawn at random.
    ///
    /// The other requests get [`Mode::Observe`].
    pub fn share(self, share: f64) -> Self {
        self.update_settings(|settings| settings.share = Some(share))
    }

    /// Sets the [mode](Self::mode) to [`Mode::Observe`] if true, and to [`Mode::Enforce`] if false.
    pub fn observe_only(self, observe_only: bool) -> Self {
        self.mode(if observe_only { Mode::Observe } else { Mode::Enforce })
    }

    /// Names this service in its expiries, so that callers up the chain can say where the time went.
    ///
    /// The name, the budget and the phase go to [trusted](Self::trust) callers only, and appear there
    /// as [`Cancelled::blame`](crate::Cancelled::blame). Set a [`reserve`](Self::reserve) of a
    /// round trip or more too, or the caller's own timer fires before the answer arrives.
    ///
    /// A name is 1 to 32 ASCII letters, digits, dots, hyphens and underscores.
    pub fn name(self, name: impl AsRef<str>) -> Self {
        self.update_settings(|settings| settings.name = Some(intern(name.as_ref())))
    }

    /// Calls `report` once for each request, when its work has ended. It must not block or panic.
    pub fn on_report(self, report: impl Fn(&RequestReport) + Send + Sync + 'static) -> Self {
        self.update_settings(|settings| settings.on_report = Some(Callback(Arc::new(report))))
    }

    /// Keeps serving during a shutdown. Use it for the route of a liveness check.
    ///
    /// The [`Tracker`] then neither cancels these requests nor waits for them.
    pub fn serve_during_shutdown(self, serve: bool) -> Self {
        self.update_settings(|settings| settings.serve_during_shutdown = Some(serve))
    }

    /// Marks a route whose responses do not end by themselves, such as an event stream or a watch.
    ///
    /// A [shutdown](crate::shutdown) cancels its calls as soon as the listener closes, and does not
    /// wait for them first. They end with UNAVAILABLE, 503 or a body error.
    pub fn endless(self, is_endless: bool) -> Self {
        self.update_settings(|settings| settings.endless = Some(is_endless))
    }

    /// Sets how long after a cancellation newly entered [shields](crate::shield) may run: 30 s unless set.
    pub fn shield_ceiling(self, ceiling: impl Into<Option<Duration>>) -> Self {
        self.update_settings(|settings| settings.shield_ceiling = Some(ceiling.into()))
    }

    /// Refuses new requests while this many handlers are running with no caller: 10,000 unless set.
    ///
    /// Such handlers no longer count against HTTP/2's stream limit, so nothing else bounds them.
    /// The refusal is UNAVAILABLE or 503, and no shield is cancelled.
    pub fn max_handed_off(self, handlers: impl Into<Option<usize>>) -> Self {
        self.update_settings(|settings| settings.max_handed_off = Some(handlers.into()))
    }

    /// Reports to `tracker` rather than to [`Tracker::global`].
    pub fn tracker(self, tracker: Tracker) -> Self {
        self.update_settings(|settings| settings.tracker = Some(tracker))
    }

    /// Gives the paths that match `pattern` the settings of `layer`, on top of this one's.
    ///
    /// Patterns are axum's: `/users/{id}`, `/files/{*path}`. A gRPC method is `/shop.Orders/Place`,
    /// and a whole service `/shop.Orders/{method}`. They match the path as this layer sees it, so
    /// inside a nested router, without the prefix.
    ///
    /// A path gets the settings of the most specific route that matches it. [`trust`](Self::trust),
    /// [`tracker`](Self::tracker) and [`on_report`](Self::on_report) each come from the most specific
    /// matching route that sets them.
    ///
    /// A route may replace the server's default and cap. Nothing extends a caller's deadline.
    ///
    /// # Panics
    ///
    /// If `layer` has routes of its own, or is reloadable.
    #[track_caller]
    pub fn route(self, pattern: impl Into<String>, layer: Self) -> Self {
        let route = layer.config.into_settings();
        assert!(route.routes.is_empty(), "DeadlineLayer: a route cannot have routes of its own");
        self.update_settings(|settings| settings.routes.push((pattern.into(), route)))
    }

    /// Returns this layer, and a handle that replaces its settings while it serves.
    ///
    /// # Panics
    ///
    /// If the settings contradict each other. Any setting that is made after this call panics too.
    pub fn reloadable(self) -> (Self, Reload<Self>) {
        let (config, reload) =
            unwrap_config(self.config.into_reloadable(|layer: Self| layer.config));
        (Self { config }, reload)
    }

    #[track_caller]
    fn update_settings(self, update: impl FnOnce(&mut Settings)) -> Self {
        Self { config: self.config.update_settings(update) }
    }
}

fn unwrap_config<T>(result: Result<T, crate::config::Error>) -> T {
    result.unwrap_or_else(|error| panic!("DeadlineLayer: {error}"))
}

/// See the [`config`](crate::config) module. Settings that contradict each other are an error.
#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for DeadlineLayer {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::config::de::parse_config(deserializer).map(|config| Self { config })
    }
}

// The service needs `Clone`. Asking for it here too makes the compiler's error name it.
impl<S: Clone> Layer<S> for DeadlineLayer {
    type Service = DeadlineService<S>;

    fn layer(&self, inner: S) -> DeadlineService<S> {
        DeadlineService::new(inner, unwrap_config(self.config.get_source()))
    }
}
