//! Generates a scenario from a seed.
//!
//! A value that is repeated in a list is drawn more often.

use fastrand::Rng;

use crate::scenario::{
    Call, Client, Deployment, Enforcement, ErrorHandling, Executor, Handler, Hop, Items, Kind,
    LayerSettings, Middleware, Ms, Network, Outgoing, Protocol, Rollout, Rpc, Scenario, Server,
};

/// The timeout of a caller that intends to wait for its response.
const LONG_TIMEOUT: Ms = 20_000;

/// The probability of each feature, and the scales of the durations.
///
/// Most faults need several features at once, which independent draws would rarely combine.
#[derive(Clone, Copy)]
struct Workload {
    limit_percent: u8,
    burst_percent: u8,
    large_body_percent: u8,
    shield_percent: u8,
    budget_percent: u8,
    disconnect_percent: u8,
    backend_percent: u8,
    default_timeout_percent: u8,
    swallow_percent: u8,
    budgets: &'static [Ms],
    work_durations: &'static [Ms],
}

const MIXED: Workload = Workload {
    limit_percent: 18,
    burst_percent: 10,
    large_body_percent: 25,
    shield_percent: 25,
    budget_percent: 70,
    disconnect_percent: 25,
    backend_percent: 30,
    default_timeout_percent: 35,
    swallow_percent: 25,
    budgets: &[0, 10, 40, 40, 150, 150, 150, 600, 600, LONG_TIMEOUT, LONG_TIMEOUT],
    work_durations: &[0, 0, 10, 10, 60, 300, 2_000],
};
const HEALTHY: Workload = Workload { disconnect_percent: 0, budgets: &[LONG_TIMEOUT], ..MIXED };
const OVERLOAD: Workload = Workload {
    limit_percent: 35,
    burst_percent: 60,
    large_body_percent: 0,
    shield_percent: 10,
    budget_percent: 90,
    disconnect_percent: 10,
    backend_percent: 15,
    budgets: &[40, 150],
    work_durations: &[10, 60, 300],
    ..MIXED
};
const BULK: Workload = Workload {
    limit_percent: 8,
    burst_percent: 0,
    large_body_percent: 60,
    shield_percent: 50,
    budgets: &[40, 150, 600],
    work_durations: &[0, 300, 2_000],
    ..MIXED
};
const RELAY: Workload = Workload {
    limit_percent: 8,
    large_body_percent: 10,
    budget_percent: 45,
    disconnect_percent: 35,
    backend_percent: 100,
    budgets: &[40, 150, 150, 600, LONG_TIMEOUT],
    work_durations: &[0, 0, 10, 60, 300],
    ..MIXED
};
/// A server's own timeout expires during an outgoing call, while its caller is still waiting.
const FALLBACK: Workload = Workload {
    shield_percent: 10,
    budget_percent: 15,
    disconnect_percent: 10,
    default_timeout_percent: 80,
    swallow_percent: 80,
    budgets: &[40, 150],
    work_durations: &[0, 0, 300],
    ..RELAY
};
const WORKLOADS: [Workload; 12] = [
    HEALTHY, MIXED, MIXED, OVERLOAD, OVERLOAD, BULK, BULK, RELAY, RELAY, RELAY, FALLBACK, FALLBACK,
];

pub fn generate_scenario(seed: u64) -> Scenario {
    let mut rng = Rng::with_seed(seed);
    let workload = rng.choice(WORKLOADS).unwrap();
    let protocols = [Protocol::Grpc, Protocol::Grpc, Protocol::Http1, Protocol::Http2];
    let protocol = rng.choice(protocols).unwrap();
    Generator { rng, workload, protocol }.draw_scenario()
}

/// Creates a call that shows whether the other calls leave the connection and the limits usable.
fn create_canary_call(start: Ms) -> Call {
    let message = Items { count: 1, size: 10, interval: 0, first_read_delay: 0, read_interval: 0 };
    let handler = Handler {
        work_duration: 0,
        reads_first: true,
        is_shielded: false,
        rejects: false,
        executor: Executor::Inline,
    };
    Call {
        start,
        budget: None,
        disconnect_after: LONG_TIMEOUT,
        keeps_client: false,
        rpc: Rpc { kind: Kind::Unary, request: message, handler, response: message },
        outgoing: None,
    }
}

fn find_deadline_layer(layers: &[Middleware]) -> usize {
    layers.iter().position(|layer| *layer == Middleware::Deadline).unwrap()
}

struct Generator {
    rng: Rng,
    workload: Workload,
    protocol: Protocol,
}

impl Generator {
    fn draw_from<T: Copy>(&mut self, values: &[T]) -> T {
        *self.rng.choice(values).unwrap()
    }

    fn draw_bool(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    /// Draws a duration between half of one of `scales` and all of it.
    fn draw_duration(&mut self, scales: &[Ms]) -> Ms {
        let scale = self.draw_from(scales);
        self.rng.u64(scale.div_ceil(2)..=scale)
    }

    fn draw_timeout(&mut self, percent: u8) -> Option<Ms> {
        self.draw_bool(percent).then(|| self.draw_duration(self.workload.budgets).max(2))
    }

    fn draw_limit(&mut self, percent: u8) -> Option<usize> {
        self.draw_bool(percent).then(|| self.rng.usize(1..=4))
    }

    fn draw_scenario(&mut self) -> Scenario {
        let mut scenario = Scenario {
            protocol: self.protocol,
            hops: vec![self.draw_first_hop()],
            network: self.draw_network(),
            calls: Vec::new(),
            shuffle_seed: None,
        };
        if scenario.hops[0].deployment.has_server() && self.draw_bool(self.workload.backend_percent)
        {
            scenario.hops.push(self.draw_backend_hop());
        }
        // A service config's timeout would replace a `default_timeout`, which the baseline keeps.
        let has_default = scenario
            .hops
            .iter()
            .flat_map(Hop::list_active_settings)
            .any(|settings| settings.default_timeout.is_some());
        for layer in &mut scenario.hops[0].client.layers {
            if let Middleware::ServiceConfig { has_timeout, .. } = layer {
                *has_timeout &= !has_default;
            }
        }
        for _ in 0..self.rng.usize(1..=3) {
            let call = self.draw_call(&scenario);
            scenario.calls.extend(self.repeat_call(call));
        }
        for _ in 0..self.rng.usize(0..=3) {
            scenario.calls.push(create_canary_call(self.rng.u64(0..1_500)));
        }
        scenario
    }

    fn draw_first_hop(&mut self) -> Hop {
        let deployment = match self.draw_bool(65) {
            true => Deployment::Both,
            false => self.draw_from(&[Deployment::ClientOnly, Deployment::ServerOnly]),
        };
        let (mut client, server) = (self.draw_client(), self.draw_server(deployment));
        // A stream limit refuses calls that the retry layer would resend, so the loads would differ.
        let may_retry = deployment.has_client() && server.max_streams.is_none();
        if self.protocol == Protocol::Grpc && may_retry && self.draw_bool(45) {
            let (is_hedged, has_timeout) = (self.draw_bool(50), self.draw_bool(30));
            let layers = &mut client.layers;
            let index = self.rng.usize(find_deadline_layer(layers) + 1..=layers.len());
            layers.insert(index, Middleware::ServiceConfig { is_hedged, has_timeout });
        }
        Hop { deployment, client, server }
    }

    fn draw_backend_hop(&mut self) -> Hop {
        let deployment = if self.draw_bool(80) { Deployment::Both } else { Deployment::ClientOnly };
        let client = Client {
            layers: vec![Middleware::Deadline],
            is_balanced: false,
            channel_limit: None,
            max_timeout: self.draw_timeout(25),
        };
        Hop { deployment, client, server: self.draw_server(deployment) }
    }

    /// Draws middleware that suits either end, in any order.
    fn draw_middleware(&mut self, limit_percent: u8) -> Vec<Middleware> {
        let mut layers = Vec::new();
        layers.extend(self.draw_bool(25).then_some(Middleware::Interceptor));
        layers.extend(self.draw_limit(15).map(Middleware::Buffer));
        layers.extend(self.draw_limit(limit_percent).map(Middleware::ConcurrencyLimit));
        self.rng.shuffle(&mut layers);
        layers
    }

    fn draw_client(&mut self) -> Client {
        // A limit here masks any on the server, so it is drawn less often.
        let percent = self.workload.limit_percent / 2;
        let mut layers = self.draw_middleware(percent);
        // The layer's docs require it to be outside any buffer.
        let buffer_index = layers.iter().rposition(|layer| matches!(layer, Middleware::Buffer(_)));
        let index = self.rng.usize(buffer_index.map_or(0, |index| index + 1)..=layers.len());
        layers.insert(index, Middleware::Deadline);
        let channel_limit = self.draw_limit(percent).filter(|_| self.protocol == Protocol::Grpc);
        Client { layers, is_balanced: self.draw_bool(12), channel_limit, max_timeout: None }
    }

    fn draw_server(&mut self, deployment: Deployment) -> Server {
        use Rollout::{Enforce, Observe, OutsideShare, Signal};

        let (percent, protocol) = (self.workload.limit_percent, self.protocol);
        let mut layers = self.draw_middleware(percent);
        layers.insert(self.rng.usize(..=layers.len()), Middleware::Deadline);
        let [mut settings, mut second_settings] = [LayerSettings::default(); 2];
        if deployment.has_server() {
            settings = self.draw_settings();
            settings.grace = self.draw_duration(&[0, 0, 0, 0, 0, 0, 30, 300]);
            if self.draw_bool(40) {
                settings.rollout =
                    self.draw_from(&[Observe, Observe, OutsideShare, Signal, Signal]);
            }
            if self.draw_bool(20) {
                let index = self.rng.usize(..=find_deadline_layer(&layers));
                layers.insert(index, Middleware::SecondDeadline);
                second_settings = self.draw_settings();
                second_settings.rollout = self.draw_from(&[Enforce, Enforce, Enforce, Observe]);
            }
        }
        let max_streams = self.draw_limit(percent / 2).filter(|_| protocol != Protocol::Http1);
        Server {
            layers,
            connection_limit: self
                .draw_limit(percent * 3 / 2)
                .filter(|_| protocol == Protocol::Grpc),
            max_streams: max_streams.map(|count| count as u32),
            settings,
            second_settings,
        }
    }

    /// The layer requires `reserve < default_timeout <= max_timeout`.
    fn draw_settings(&mut self) -> LayerSettings {
        let reserve = self.draw_duration(&[0, 0, 0, 0, 0, 0, 8, 60]);
        let max_timeout = self.draw_timeout(25).map(|timeout| timeout + reserve);
        let default_timeout = self
            .draw_timeout(self.workload.default_timeout_percent)
            .map(|timeout| (timeout + reserve).min(max_timeout.unwrap_or(Ms::MAX)));
        LayerSettings { default_timeout, max_timeout, reserve, ..LayerSettings::default() }
    }

    fn draw_network(&mut self) -> Network {
        let pause_start = self.rng.u64(0..400);
        Network {
            latency: self.draw_duration(&[0, 1, 4, 20]),
            connect_duration: self.draw_duration(&[0, 0, 2, 10, 300]),
            pause: pause_start..pause_start + self.draw_duration(&[0, 0, 0, 60, 600]),
            // A small window fills as a large one does, at a fraction of the cost.
            window: self.draw_bool(92).then_some(65_535),
        }
    }

    /// Real traffic is repetitive, and some faults need many calls of one kind.
    fn repeat_call(&mut self, mut call: Call) -> Vec<Call> {
        let rpcs = call.outgoing.iter().map(|outgoing| outgoing.rpc).chain([call.rpc]);
        let mut bodies = rpcs.flat_map(|rpc| [rpc.request, rpc.response]);
        let is_small = bodies.all(|items| items.count * items.size < 1_000);
        let copy_count = match is_small && self.draw_bool(self.workload.burst_percent) {
            true => self.rng.usize(6..=30),
            false => self.draw_from(&[1, 1, 2, 3]),
        };
        let max_spacing = self.draw_from(&[0, 2, 20, 200]);
        let copy_call = |_| {
            call.start += self.rng.u64(0..=max_spacing);
            call.clone()
        };
        (0..copy_count).map(copy_call).collect()
    }

    fn draw_call(&mut self, scenario: &Scenario) -> Call {
        let workload = self.workload;
        let enforcement = match scenario.hops[0].deployment {
            Deployment::ServerOnly if self.draw_bool(50) => Enforcement::Header,
            _ if self.draw_bool(70) => Enforcement::Scope,
            _ => Enforcement::HeaderAndTimeout,
        };
        let kind = self.draw_kind();
        let rpc = self.draw_rpc(scenario, 0, kind);
        let has_outgoing = scenario.hops.len() > 1 && self.draw_bool(85);
        Call {
            start: self.draw_duration(&[0, 10, 100, 400, 1_000]),
            budget: self
                .draw_bool(workload.budget_percent)
                .then(|| (self.draw_duration(workload.budgets), enforcement)),
            disconnect_after: match self.draw_bool(workload.disconnect_percent) {
                true => self.draw_duration(&[4, 40, 150, 600]),
                false => LONG_TIMEOUT,
            },
            keeps_client: self.draw_bool(10),
            rpc,
            outgoing: has_outgoing.then(|| self.draw_outgoing(scenario, rpc)),
        }
    }

    fn draw_outgoing(&mut self, scenario: &Scenario, parent: Rpc) -> Outgoing {
        use ErrorHandling::{Cache, Propagate, Swallow, Unwrap};

        let is_relayed = parent.kind.streams_response() && self.draw_bool(50);
        let kind = if is_relayed { Kind::Download } else { self.draw_kind() };
        let mut rpc = self.draw_rpc(scenario, 1, kind);
        if is_relayed {
            rpc.response.count = parent.response.count;
        }
        let on_error = match self.draw_from(&[Propagate, Unwrap, Cache]) {
            _ if self.draw_bool(self.workload.swallow_percent) => Swallow,
            // A stream cannot be cached.
            Cache if is_relayed => Propagate,
            on_error => on_error,
        };
        let (timeout, mut is_concurrent) = (self.draw_timeout(25), self.draw_bool(40));
        // A request's end cancels a spawned task even in observe mode. That also resets an upload,
        // or a call beside a shield, which dropping the task would not.
        if scenario.hops[0].is_observing() && parent.handler.executor == Executor::Spawn {
            is_concurrent &= !parent.handler.is_shielded;
            if kind.streams_request() {
                (rpc.kind, rpc.request.count, rpc.response.count) = (Kind::Unary, 1, 1);
            }
        }
        Outgoing { rpc, timeout, is_relayed, is_concurrent, on_error }
    }

    fn draw_kind(&mut self) -> Kind {
        self.draw_from(&[Kind::Unary, Kind::Unary, Kind::Download, Kind::Upload, Kind::Chat])
    }

    fn draw_rpc(&mut self, scenario: &Scenario, hop: usize, kind: Kind) -> Rpc {
        let request = self.draw_items(kind.streams_request(), &scenario.network);
        let mut response = self.draw_items(kind.streams_response(), &scenario.network);
        if kind == Kind::Chat {
            response.count = request.count;
            response.size = response.size.min(request.size.max(100));
        }
        // A limit inside the server's layer counts a shielded handler until its shield ends.
        let layers = &scenario.hops[hop].server.layers;
        let has_inner_limit = layers[..find_deadline_layer(layers)]
            .iter()
            .any(|layer| matches!(layer, Middleware::ConcurrencyLimit(_)));
        let handler = Handler {
            work_duration: self.draw_duration(self.workload.work_durations),
            reads_first: self.draw_bool(50),
            is_shielded: self.draw_bool(self.workload.shield_percent) && !has_inner_limit,
            rejects: self.draw_bool(5) && hop == 0,
            executor: match self.draw_bool(30) {
                true => self.draw_from(&[Executor::Spawn, Executor::Inherit]),
                false => Executor::Inline,
            },
        };
        Rpc { kind, request, handler, response }
    }

    fn draw_items(&mut self, is_stream: bool, network: &Network) -> Items {
        let large = if network.window.is_some() { 200_000 } else { 3_000_000 };
        let (count, size) = match (is_stream, self.draw_bool(self.workload.large_body_percent)) {
            (false, false) if self.draw_bool(15) => (1, 0),
            (false, false) => (1, self.rng.usize(1..200)),
            (false, true) => (1, self.rng.usize(large / 20..large)),
            (true, false) => (self.rng.usize(0..8), self.rng.usize(1..100)),
            (true, true) if self.draw_bool(40) => {
                (self.rng.usize(1..3), large / self.rng.usize(1..4))
            }
            (true, true) => (self.rng.usize(6..16), self.rng.usize(large / 20..large / 8)),
        };
        Items {
            count,
            size,
            interval: if is_stream { self.draw_duration(&[0, 0, 8, 60]) } else { 0 },
            first_read_delay: self.draw_duration(&[0, 0, 0, 0, 100, 2_000]),
            read_interval: self.draw_duration(&[0, 0, 0, 30]),
        }
    }
}
