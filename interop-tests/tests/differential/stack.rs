//! Builds the drawn middleware, with the library's layers or with the baseline's replacements.

use std::{
    hash::{BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use http::Request;
use serde_json::json;
use tonic::service::interceptor::InterceptedService;
use tower::{
    Layer, Service, ServiceExt,
    balance::p2c::Balance,
    buffer::Buffer,
    discover::ServiceList,
    limit::ConcurrencyLimit,
    load::{CompleteOnResponse, PendingRequestsDiscover},
    util::rng::HasherRng,
};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer, config::Mode, retry::ServiceConfig};
use tower_deadline_interop::ms;

use crate::{
    baseline,
    context::{Context, Program},
    probes,
    scenario::{LayerSettings, Middleware, Rollout},
    service::{BoxedBody, Channel, HttpService, Stack, box_service, intercept_calls},
    trace::Resource,
    wire::{Side, read_id},
};

/// Builds one end of one hop.
pub struct StackBuilder<'a> {
    pub context: &'a Arc<Context>,
    pub hop: usize,
}

impl StackBuilder<'_> {
    /// `connect` creates one channel.
    pub fn build_client<B: BoxedBody, S: HttpService<B>>(
        &self,
        connect: impl Fn() -> S,
    ) -> Channel<B> {
        let client = &self.context.scenario.hops[self.hop].client;
        let (&first, rest) = client.layers.split_first().expect("`Deadline` is always listed");
        let add = |inner: Stack<B>, layer: &Middleware| self.add_layer(Side::Client, *layer, inner);
        let innermost = if client.is_balanced {
            add(balance_channels(vec![box_service(connect()), box_service(connect())]), &first)
        } else if self.context.program == Program::LayeredOverBox {
            add(box_service(connect()), &first)
        } else {
            // The first layer sees the transport's real type, as it does in a user's program.
            self.add_layer(Side::Client, first, connect())
        };
        Channel(probes::record_response_metadata(self.context, rest.iter().fold(innermost, add)))
    }

    pub fn build_server<B: BoxedBody>(&self, handler: impl HttpService<B>) -> Stack<B> {
        let add = |inner: Stack<B>, layer: &Middleware| self.add_layer(Side::Server, *layer, inner);
        let innermost = probes::record_handler(self.context, box_service(handler));
        let layers = &self.context.scenario.hops[self.hop].server.layers;
        probes::record_transport(self.context, layers.iter().fold(innermost, add))
    }

    fn add_layer<B: BoxedBody>(
        &self,
        side: Side,
        layer: Middleware,
        inner: impl HttpService<B>,
    ) -> Stack<B> {
        let (context, hop) = (self.context, &self.context.scenario.hops[self.hop]);
        let is_client_layered = context.is_client_layered(self.hop);
        match layer {
            Middleware::Deadline | Middleware::SecondDeadline if side == Side::Server => {
                self.add_server_layer(layer == Middleware::Deadline, box_service(inner))
            }
            Middleware::Deadline if is_client_layered => self.add_client_layer(inner),
            Middleware::Deadline if hop.deployment.has_client() => {
                let stack = box_service(inner);
                if self.hop == 1 { baseline::limit_outgoing_calls(context, stack) } else { stack }
            }
            Middleware::ServiceConfig { is_hedged, has_timeout } if is_client_layered => {
                add_retry_layer(&create_service_config(is_hedged, has_timeout), box_service(inner))
            }
            Middleware::Deadline
            | Middleware::SecondDeadline
            | Middleware::ServiceConfig { .. } => box_service(inner),
            Middleware::Interceptor => {
                box_service(InterceptedService::new(inner, |mut request: tonic::Request<()>| {
                    request.metadata_mut().append("x-intercepted", "yes".parse().unwrap());
                    Ok(request)
                }))
            }
            Middleware::Buffer(size) => box_service(Buffer::new(box_service(inner), size)),
            Middleware::ConcurrencyLimit(limit) => {
                let permit = [Resource::ClientPermit, Resource::ServerPermit][side as usize];
                let inner = probes::record_permit(context, permit, box_service(inner));
                box_service(ConcurrencyLimit::new(inner, limit))
            }
        }
    }

    fn add_client_layer<B: BoxedBody>(&self, inner: impl HttpService<B>) -> Stack<B> {
        let context = self.context.clone();
        let max_timeout = context.scenario.hops[self.hop].client.max_timeout;
        let layer = PropagateDeadlineLayer.max_timeout(max_timeout.map(ms));
        if self.hop == 0 || max_timeout.is_some() || context.is_server_layered(0) {
            return box_service(layer.layer(inner));
        }
        // An observed request's call that has no limit of its own must behave as without the layer.
        intercept_calls(box_service(inner), move |inner, request| {
            let outgoing = context.scenario.calls[read_id(request.headers()).index].outgoing;
            match outgoing.and_then(|outgoing| outgoing.timeout) {
                Some(_) => box_service(layer.layer(inner.clone())).call(request),
                None => inner.call(request),
            }
        })
    }

    fn add_server_layer<B: BoxedBody>(&self, is_first: bool, mut stack: Stack<B>) -> Stack<B> {
        let (context, hop) = (self.context, &self.context.scenario.hops[self.hop]);
        let settings = if is_first { hop.server.settings } else { hop.server.second_settings };
        let is_active = hop.applies_deadlines() && !settings.rollout.is_observing();
        if context.is_server_layered(self.hop) {
            let layer = create_server_layer(settings).tracker(context.tracker.clone());
            stack = box_service(layer.layer(stack));
        } else if is_active {
            // The server's own timeouts include the wait for readiness.
            if hop.list_active_settings().any(|settings| settings != LayerSettings::default()) {
                stack = baseline::defer_readiness(stack);
            }
            if is_first {
                stack = baseline::enforce_limits(context, stack);
            }
        } else if context.program == Program::WithoutObservers && hop.is_observing() {
            stack = baseline::defer_readiness(stack);
        }
        if is_active { probes::record_limits(context, settings, stack) } else { stack }
    }
}

fn create_server_layer(settings: LayerSettings) -> DeadlineLayer {
    let layer = DeadlineLayer
        .default_timeout(settings.default_timeout.map(ms))
        .max_timeout(settings.max_timeout.map(ms))
        .reserve(ms(settings.reserve))
        .grace(ms(settings.grace));
    match settings.rollout {
        Rollout::Observe => layer.mode(Mode::Observe),
        Rollout::OutsideShare => layer.mode(Mode::Enforce).share(0.0),
        Rollout::Signal => layer.mode(Mode::Signal),
        Rollout::Enforce => layer,
    }
}

/// No call ends with OUT_OF_RANGE or lasts an hour, so each makes one attempt, as on the baseline.
fn create_service_config(is_hedged: bool, has_timeout: bool) -> ServiceConfig {
    let mut method = json!({ "name": [{}], "timeout": has_timeout.then_some("3600s") });
    if is_hedged {
        method["hedgingPolicy"] = json!({ "maxAttempts": 2, "hedgingDelay": "3600s" });
    } else {
        method["retryPolicy"] = json!({
            "maxAttempts": 2,
            "initialBackoff": "0.01s",
            "maxBackoff": "0.01s",
            "backoffMultiplier": 1,
            "retryableStatusCodes": ["OUT_OF_RANGE"],
        });
    }
    let config = ServiceConfig::from_json(&json!({ "methodConfig": [method] }).to_string());
    // Large uploads overflow this buffer, and small ones do not.
    config.unwrap().max_buffer_per_call(100_000)
}

/// The layer takes tonic's body. Under gRPC `B` is that type, and wrapping it changes nothing.
fn add_retry_layer<B: BoxedBody>(config: &ServiceConfig, inner: Stack<B>) -> Stack<B> {
    let inner = inner.map_request(|request: Request<tonic::body::Body>| request.map(B::wrap_body));
    box_service(
        config.layer(inner).map_request(|request: Request<B>| request.map(tonic::body::Body::new)),
    )
}

/// tower's balancer with a fixed seed. tonic's `balance_list` is this, but takes no connector.
fn balance_channels<B: BoxedBody>(channels: Vec<Stack<B>>) -> Stack<B> {
    let channels = ServiceList::new(channels);
    let loads = PendingRequestsDiscover::new(channels, CompleteOnResponse::default());
    let rng = HasherRng::with_hasher(BuildHasherDefault::<DefaultHasher>::default());
    box_service(Buffer::new(Balance::from_rng(loads, rng), 1024))
}
