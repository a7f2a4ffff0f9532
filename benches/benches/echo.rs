//! A real tonic server and client on loopback, with the layers and without.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use clap::{Parser, ValueEnum};
use futures_util::{StreamExt, future::join_all, stream, stream::BoxStream};
use tokio::runtime::{Builder, Runtime};
use tonic::{
    Request, Response, Status, Streaming,
    metadata::MetadataValue,
    transport::{Channel, Server, server::TcpIncoming},
};
use tower::{Layer, layer::util::Identity};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer, with_deadline};
use tower_deadline_benches::rounds::{Options, quantile, runtime};
use tower_deadline_proto::probe::{
    Reply, Task,
    probe_client::ProbeClient,
    probe_server::{Probe, ProbeServer},
};

const CALLERS: u64 = 16;

struct Echo;

type Replies = BoxStream<'static, Result<Reply, Status>>;

fn echo(task: Task) -> Reply {
    Reply { payload: task.payload, ..Reply::default() }
}

#[tonic::async_trait]
impl Probe for Echo {
    type DownloadStream = Replies;
    type ChatStream = Replies;

    async fn unary(&self, request: Request<Task>) -> Result<Response<Reply>, Status> {
        Ok(Response::new(echo(request.into_inner())))
    }

    async fn download(&self, request: Request<Task>) -> Result<Response<Replies>, Status> {
        let task = request.into_inner();
        let replies = stream::iter(0..task.count).then(move |_| {
            let (reply, is_paced) = (echo(task.clone()), task.wait_ms > 0);
            async move {
                if is_paced {
                    // tonic packs messages that are ready together into one frame.
                    tokio::task::yield_now().await;
                }
                Ok(reply)
            }
        });
        Ok(Response::new(replies.boxed()))
    }

    async fn upload(&self, _: Request<Streaming<Task>>) -> Result<Response<Reply>, Status> {
        Err(Status::unimplemented("not measured"))
    }

    async fn chat(&self, _: Request<Streaming<Task>>) -> Result<Response<Replies>, Status> {
        Err(Status::unimplemented("not measured"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Work {
    Unary,
    /// With a `traceparent` that changes on each call, and two constant headers.
    TracedUnary,
    Stream,
    PacedStream,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Stack {
    Layered,
    /// Plain tonic, sent the same deadline through `set_timeout`.
    Baseline,
    BaselineWithoutDeadline,
}

impl Work {
    fn is_unary(self) -> bool {
        matches!(self, Self::Unary | Self::TracedUnary)
    }

    /// Each call has a budget of its own, spread over 10 ms as those of real callers are.
    fn draw_budget(self) -> Duration {
        let longest = Duration::from_secs(if self.is_unary() { 5 } else { 90 });
        longest - Duration::from_micros(fastrand::u64(..10_000))
    }

    /// Calls or messages in a round, for each caller.
    fn round(self) -> u64 {
        match self {
            Self::Unary | Self::TracedUnary => 200,
            Self::Stream => 20_000,
            Self::PacedStream => 2_000,
        }
    }
}

/// Starts a server, and returns a function that times `count` calls or messages for each caller.
fn connect(runtime: &Runtime, stack: Stack) -> Box<dyn Fn(Work, u64) -> Duration + '_> {
    macro_rules! with_layers {
        ($server:expr, $client:expr) => {{
            let _entered = runtime.enter();
            let incoming =
                TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
            let url = format!("http://{}", incoming.local_addr().unwrap());
            let server = Server::builder().layer($server).add_service(ProbeServer::new(Echo));
            runtime.spawn(server.serve_with_incoming(incoming));
            let client =
                ProbeClient::new($client.layer(Channel::from_shared(url).unwrap().connect_lazy()));
            Box::new(move |work, count| {
                let caller = |_| {
                    let mut client = client.clone();
                    runtime.spawn(async move {
                        for _ in 0..if work.is_unary() { count } else { 1 } {
                            let budget = work.draw_budget();
                            let request = build_request(stack, work, count, budget);
                            let call = pin!(async {
                                if work.is_unary() {
                                    client.unary(request).await.unwrap();
                                } else {
                                    let replies = client.download(request).await.unwrap();
                                    let replies = replies.into_inner().map(Result::unwrap);
                                    assert_eq!(replies.count().await as u64, count);
                                }
                            });
                            match stack {
                                Stack::Layered => with_deadline(budget, call).await,
                                _ => call.await,
                            }
                        }
                    })
                };
                let start = Instant::now();
                let callers = runtime.block_on(join_all((0..CALLERS).map(caller)));
                callers.into_iter().for_each(|caller| caller.unwrap());
                start.elapsed()
            })
        }};
    }
    match stack {
        Stack::Layered => with_layers!(DeadlineLayer, PropagateDeadlineLayer),
        _ => with_layers!(Identity::new(), Identity::new()),
    }
}

fn build_request(stack: Stack, work: Work, count: u64, budget: Duration) -> Request<Task> {
    let wait_ms = (work == Work::PacedStream).into();
    // h2 closes a connection that is flooded with frames of under 256 bytes.
    let size = if work == Work::PacedStream { 256 } else { 32 };
    let mut request = Request::new(Task { wait_ms, count, payload: vec![7; size] });
    if work == Work::TracedUnary {
        let traceparent = format!("00-{:032x}-{:016x}-01", fastrand::u128(..), fastrand::u64(..));
        let metadata = request.metadata_mut();
        metadata.insert("traceparent", traceparent.parse().unwrap());
        metadata.insert("authorization", MetadataValue::from_static("Bearer 0123456789abcdef"));
        metadata.insert("x-tenant", MetadataValue::from_static("7"));
    }
    if stack == Stack::Baseline {
        request.set_timeout(budget);
    }
    request
}

/// Instructions for each call or message, from the difference between a long run and a short one.
fn instructions(work: Work, stack: Stack) -> Option<f64> {
    let count = |rounds: u64| {
        let name =
            |value: Option<clap::builder::PossibleValue>| value.unwrap().get_name().to_owned();
        let (work, stack) = (name(work.to_possible_value()), name(stack.to_possible_value()));
        let arguments =
            ["--only-work", &work, "--only-stack", &stack, "--rounds", &rounds.to_string()];
        tower_deadline_benches::instructions::instructions(&arguments)
    };
    Some((count(2)? - count(1)?) / (work.round() * CALLERS) as f64)
}

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
    /// With `--only-stack`, runs one case on one thread, for valgrind to count.
    #[arg(long, hide = true)]
    only_work: Option<Work>,
    #[arg(long, hide = true)]
    only_stack: Option<Stack>,
}

fn main() {
    let Arguments { options, only_work, only_stack } = Arguments::parse();
    if let Some((work, stack)) = only_work.zip(only_stack) {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let time = connect(&runtime, stack);
        (0..options.rounds).for_each(|_| _ = time(work, work.round()));
        return;
    }

    let runtime = runtime(2);
    let stacks = [Stack::Layered, Stack::Baseline, Stack::BaselineWithoutDeadline];
    let timers = stacks.map(|stack| connect(&runtime, stack));
    println!(
        "| work | beside | throughput (quartiles) | instructions, ours | theirs |\n|---|---|--:|--:|--:|"
    );
    for &work in
        Work::value_variants().iter().filter(|work| format!("{work:?}").contains(&options.filter))
    {
        let round = |_| timers.each_ref().map(|time| time(work, work.round()));
        let rounds: Vec<_> = (0..options.rounds).map(round).collect();
        let counts = stacks.map(|stack| instructions(work, stack));
        let counts = counts
            .map(|count| count.map_or("needs valgrind".into(), |count| format!("{count:.0}")));
        for peer in 1..stacks.len() {
            let shares =
                || rounds.iter().map(|round| 100.0 * round[peer].div_duration_f64(round[0]));
            let [low, median, high] =
                [0.25, 0.5, 0.75].map(|fraction| quantile(shares(), fraction));
            let (beside, ours, theirs) = (stacks[peer], &counts[0], &counts[peer]);
            println!(
                "| {work:?} | {beside:?} | {median:.1}% ({low:.0} to {high:.0}) | {ours} | {theirs} |"
            );
        }
    }
}
