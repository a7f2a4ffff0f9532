//! What one seed describes: the stacks, the network and the calls.

use std::{fmt, ops::Range};

/// Simulated milliseconds: a duration, or a time since the run began.
pub type Ms = u64;

#[derive(Clone, Debug, PartialEq)]
pub struct Scenario {
    pub protocol: Protocol,
    /// Hop 0 is from the callers to the first server. Hop 1 is from its handlers to a backend.
    pub hops: Vec<Hop>,
    pub network: Network,
    pub calls: Vec<Call>,
    /// Seeds a shuffle of the tasks within one millisecond. `None` keeps tokio's order.
    pub shuffle_seed: Option<u64>,
}

/// Identifies one RPC: `calls[index]` at hop 0, or its handler's outgoing call at hop 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RpcId {
    pub index: usize,
    pub hop: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Grpc,
    Http1,
    Http2,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hop {
    pub deployment: Deployment,
    pub client: Client,
    pub server: Server,
}

/// Which ends of a hop use the library in the layered program.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Deployment {
    Both,
    ClientOnly,
    ServerOnly,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Client {
    /// Innermost first.
    pub layers: Vec<Middleware>,
    /// Whether a balancer spreads the calls over two channels.
    pub is_balanced: bool,
    /// tonic's `Endpoint::concurrency_limit`.
    pub channel_limit: Option<usize>,
    /// The client layer's `max_timeout`. Only hop 1 has one.
    pub max_timeout: Option<Ms>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    /// Innermost first.
    pub layers: Vec<Middleware>,
    /// tonic's `concurrency_limit_per_connection`.
    pub connection_limit: Option<usize>,
    pub max_streams: Option<u32>,
    /// The settings of [`Middleware::Deadline`].
    pub settings: LayerSettings,
    /// The settings of [`Middleware::SecondDeadline`].
    pub second_settings: LayerSettings,
}

/// The settings of one `DeadlineLayer`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LayerSettings {
    pub rollout: Rollout,
    pub default_timeout: Option<Ms>,
    pub max_timeout: Option<Ms>,
    pub reserve: Ms,
    pub grace: Ms,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Rollout {
    Observe,
    /// `Enforce` with a `share` of 0, so that every request is observed.
    OutsideShare,
    Signal,
    #[default]
    Enforce,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Middleware {
    /// The library's layer for this end.
    Deadline,
    /// Another `DeadlineLayer`, inside the first.
    SecondDeadline,
    Interceptor,
    Buffer(usize),
    ConcurrencyLimit(usize),
    /// The library's retry layer, with a policy and a timeout that no scenario triggers.
    ServiceConfig {
        is_hedged: bool,
        has_timeout: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub latency: Ms,
    pub connect_duration: Ms,
    /// Nothing is delivered during this interval.
    pub pause: Range<Ms>,
    /// Every HTTP/2 window, or the socket buffer under HTTP/1.1. `None` keeps the defaults.
    pub window: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub start: Ms,
    pub budget: Option<(Ms, Enforcement)>,
    /// How long after `start` the caller drops the call. Every call has one, so every run ends.
    pub disconnect_after: Ms,
    /// Whether the caller's clone of the client outlives the call.
    pub keeps_client: bool,
    pub rpc: Rpc,
    pub outgoing: Option<Outgoing>,
}

/// A call that the first server's handler makes to the backend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outgoing {
    pub rpc: Rpc,
    /// The limit of a `with_deadline` around the call.
    pub timeout: Option<Ms>,
    /// Whether each item of the handler's response waits for one of this call's response.
    /// Otherwise the handler reads the whole response before it returns its own head.
    pub is_relayed: bool,
    /// Whether the call is joined with the handler's work, rather than made after it.
    pub is_concurrent: bool,
    pub on_error: ErrorHandling,
}

/// What a handler does with the error of its outgoing call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ErrorHandling {
    Propagate,
    /// Continues with a fallback value.
    Swallow,
    Unwrap,
    /// Stores a fallback value in the `OnceCell` that the call was initializing.
    Cache,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rpc {
    pub kind: Kind,
    pub request: Items,
    pub handler: Handler,
    pub response: Items,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Unary,
    Download,
    Upload,
    Chat,
}

/// How a caller applies its budget.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Enforcement {
    /// The library's `timeout`. A caller without the library uses `HeaderAndTimeout`.
    Scope,
    /// A `grpc-timeout` header, and tokio's `timeout` around the whole call.
    HeaderAndTimeout,
    /// The header alone, as with curl.
    Header,
}

/// The messages of one direction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Items {
    pub count: usize,
    pub size: usize,
    /// The time that each takes to produce.
    pub interval: Ms,
    /// The reader's delay before the first.
    pub first_read_delay: Ms,
    /// The reader's delay after each.
    pub read_interval: Ms,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Handler {
    pub work_duration: Ms,
    /// Whether the request is read before the work, rather than after it.
    pub reads_first: bool,
    /// Whether the work, and the production of each streamed item, is shielded.
    pub is_shielded: bool,
    /// Whether the response is an error of the application's own.
    pub rejects: bool,
    /// Where the work, the outgoing call and a response stream's producer run.
    pub executor: Executor,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Executor {
    Inline,
    /// The library's `spawn`.
    Spawn,
    /// `tokio::spawn(inherit(..))`.
    Inherit,
}

impl RpcId {
    pub fn with_hop(self, hop: usize) -> Self {
        Self { hop, ..self }
    }
}

impl Deployment {
    pub fn has_client(self) -> bool {
        self != Self::ServerOnly
    }

    pub fn has_server(self) -> bool {
        self != Self::ClientOnly
    }
}

impl Rollout {
    pub fn is_observing(self) -> bool {
        matches!(self, Self::Observe | Self::OutsideShare)
    }
}

impl Hop {
    pub fn is_observing(&self) -> bool {
        self.server.settings.rollout.is_observing()
    }

    /// Whether the server has a layer that acts on deadlines.
    pub fn applies_deadlines(&self) -> bool {
        self.deployment.has_server() && !self.is_observing()
    }

    /// Whether the server has a layer that drops a handler at its deadline.
    pub fn is_enforcing(&self) -> bool {
        self.deployment.has_server() && self.server.settings.rollout == Rollout::Enforce
    }

    /// The settings of the server's layers that act on deadlines, outermost first.
    pub fn list_active_settings(&self) -> impl Iterator<Item = LayerSettings> {
        let Server { settings, second_settings, layers, .. } = &self.server;
        let has_second =
            layers.contains(&Middleware::SecondDeadline) && !second_settings.rollout.is_observing();
        let all_settings = [Some(*settings), has_second.then_some(*second_settings)];
        all_settings.into_iter().flatten().filter(|_| self.applies_deadlines())
    }

    pub fn find_max_reserve(&self) -> Ms {
        self.list_active_settings().map(|settings| settings.reserve).max().unwrap_or(0)
    }
}

impl Kind {
    pub fn streams_request(self) -> bool {
        matches!(self, Self::Upload | Self::Chat)
    }

    pub fn streams_response(self) -> bool {
        matches!(self, Self::Download | Self::Chat)
    }
}

impl Network {
    /// When bytes that are written at `sent_at` reach the other end.
    pub fn compute_arrival(&self, sent_at: Ms) -> Ms {
        let due_at = sent_at + self.latency;
        if self.pause.contains(&due_at) { self.pause.end } else { due_at }
    }
}

impl Scenario {
    pub fn get_rpc(&self, id: RpcId) -> Rpc {
        let call = &self.calls[id.index];
        if id.hop == 0 { call.rpc } else { call.outgoing.expect("hop 1 has a plan").rpc }
    }

    pub fn list_rpc_ids(&self) -> impl Iterator<Item = RpcId> {
        self.calls.iter().enumerate().flat_map(|(index, call)| {
            (0..=usize::from(call.outgoing.is_some())).map(move |hop| RpcId { index, hop })
        })
    }

    /// The same scenario, with every timeout and disconnect moved by `offset`.
    pub fn shift_cancellations(&self, offset: i64) -> Self {
        let shift = |duration: &mut Ms| *duration = duration.saturating_add_signed(offset);
        let mut shifted = self.clone();
        for Hop { client, server, .. } in &mut shifted.hops {
            client.max_timeout.iter_mut().for_each(shift);
            for settings in [&mut server.settings, &mut server.second_settings] {
                settings
                    .default_timeout
                    .iter_mut()
                    .chain(&mut settings.max_timeout)
                    .for_each(shift);
            }
        }
        for call in &mut shifted.calls {
            shift(&mut call.disconnect_after);
            call.budget.iter_mut().for_each(|(budget, _)| shift(budget));
            call.outgoing.iter_mut().flat_map(|outgoing| &mut outgoing.timeout).for_each(shift);
        }
        shifted
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  {:?}, {:?}", self.protocol, self.network)?;
        for (index, Hop { deployment, client, server }) in self.hops.iter().enumerate() {
            writeln!(f, "  hop {index}: {deployment:?}, {client:?}\n    {server:?}")?;
        }
        self.calls
            .iter()
            .enumerate()
            .try_for_each(|(index, call)| writeln!(f, "  {index}: {call:?}"))
    }
}
