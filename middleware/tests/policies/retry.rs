//! Retries fit the deadline, carry what is left of it, and end with the last real error.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    iter::{Repeat, repeat, repeat_n},
    time::Duration,
};

use axum::error_handling::HandleErrorLayer;
use http::{Request, Response, StatusCode};
use tokio::time::{Instant, sleep};
use tower::{BoxError, ServiceBuilder, ServiceExt, retry::Policy};
use tower_deadline::{
    CancelScope, Cancelled, Cause, DeadlineLayer, PropagateDeadlineLayer, cancelled,
    retry::{Retry, Throttle},
    shield, timeout, until_cancelled, with_deadline,
};

use crate::support::{Fault, Log, ms};

const DOWN: Fault = Fault::Own("down");

fn every(pause: u64) -> Retry<Repeat<Duration>> {
    Retry::new(repeat(ms(pause)))
}

/// When each attempt of `takes` ms starts, when the retry ends, and with what.
async fn timeline(retry: Retry<Repeat<Duration>>, takes: u64) -> (Vec<u128>, u128, Fault) {
    let (log, start) = (Log::new(), Instant::now());
    let attempt = || async {
        log.push(start.elapsed().as_millis());
        until_cancelled(sleep(ms(takes))).await?;
        Err::<Infallible, _>(DOWN)
    };
    let Err(error) = retry.run(attempt).await;
    (log.entries(), start.elapsed().as_millis(), error)
}

#[tokio::test(start_paused = true)]
async fn no_backoff_starts_that_cannot_fit() {
    let seen = timeout(ms(1000), timeline(every(400), 10)).await;
    assert_eq!(seen, Ok((vec![0, 410, 820], 830, DOWN)));
    // Nor one that would end at the very deadline.
    assert_eq!(timeout(ms(410), timeline(every(400), 10)).await, Ok((vec![0], 10, DOWN)));
}

#[tokio::test(start_paused = true)]
async fn no_attempt_starts_that_cannot_fit() {
    let retry = || every(400).min_attempt(ms(200));
    assert_eq!(timeout(ms(1000), timeline(retry(), 10)).await, Ok((vec![0, 410], 420, DOWN)));
    for budget in [0, 199] {
        let (attempts, _, error) = with_deadline(ms(budget), timeline(retry(), 10)).await;
        assert!(attempts.is_empty() && matches!(error, Fault::Cancelled(it) if it.never_started()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_attempt_that_cannot_fit_is_refused_in_the_name_of_its_deadline() {
    let retry = every(400).min_attempt(ms(200));
    let expired = with_deadline(ms(0), cancelled()).label("checkout").await.record_refusal();
    for budget in [0, 199] {
        let run = retry.run(async || Ok::<_, Fault>(()));
        assert_eq!(with_deadline(ms(budget), run).label("checkout").await, Err(expired.into()));
    }
}

#[tokio::test(start_paused = true)]
async fn so_is_the_layers_with_no_other_layer_to_refuse_it() {
    let calls = Log::new();
    let expired = with_deadline(ms(0), cancelled()).label("checkout").await.record_refusal();
    for budget in [0, 199] {
        let log = calls.clone();
        let call = ServiceBuilder::new()
            .layer(every(400).min_attempt(ms(200)).layer(UnlessOk))
            .service_fn(move |_: Request<()>| {
                log.push(budget);
                ready(Ok::<_, Fault>(Response::new(())))
            })
            .oneshot(Request::default());
        let result = with_deadline(ms(budget), call).label("checkout").await;
        assert_eq!(result.err(), Some(expired.into()));
    }
    assert!(calls.entries().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_the_deadline_cuts_gives_way_to_the_last_real_error() {
    let seen = with_deadline(ms(500), timeline(every(100), 300)).await;
    assert_eq!(seen, (vec![0, 400], 500, DOWN));
}

#[tokio::test(start_paused = true)]
async fn a_cancellation_ends_a_backoff_with_the_last_error() {
    let (scope, log) = (CancelScope::root(), Log::new());
    let retry = scope.run(async { log.push(timeline(every(400), 10).await) });
    let _ = tokio::join!(retry, async {
        sleep(ms(50)).await;
        scope.cancel(Cause::CALLER_GONE);
    });
    assert_eq!(log.entries(), [(vec![0], 50, DOWN)]);
}

#[tokio::test(start_paused = true)]
async fn it_stops_at_a_success_a_final_error_or_the_end_of_the_schedule() {
    let retry = Retry::new(repeat_n(ms(1), 2));
    let run = async |results: [Result<u32, Fault>; 4]| {
        let mut results = results.into_iter();
        let result = retry.run_if(|| ready(results.next().unwrap()), |&it| it == DOWN).await;
        (result, 4 - results.len())
    };
    let (down, denied) = (Err(DOWN), Err(Fault::Own("denied")));
    assert_eq!(run([down, Ok(1), Ok(2), Ok(3)]).await, (Ok(1), 2));
    assert_eq!(run([down, denied, Ok(2), Ok(3)]).await, (denied, 2));
    assert_eq!(run([down, down, down, Ok(3)]).await, (down, 3));
}

#[derive(Clone)]
struct UnlessOk;

impl<A: Default, B, E> Policy<Request<A>, Response<B>, E> for UnlessOk {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut Request<A>,
        result: &mut Result<Response<B>, E>,
    ) -> Option<Ready<()>> {
        (!result.as_ref().is_ok_and(|response| response.status().is_success())).then(|| ready(()))
    }

    fn clone_request(&mut self, _: &Request<A>) -> Option<Request<A>> {
        Some(Request::default())
    }
}

/// The stamps that a backend sees within a second, and what its caller hears, and when.
async fn call_backend(
    takes: u64,
    reply: Result<StatusCode, &'static str>,
) -> (Vec<String>, Result<StatusCode, String>, Duration) {
    let (log, start) = (Log::new(), Instant::now());
    let stamps = log.clone();
    let client = ServiceBuilder::new()
        .layer(every(300).layer(UnlessOk))
        .layer(PropagateDeadlineLayer)
        .service_fn(move |request: Request<String>| {
            log.push(request.headers()["grpc-timeout"].to_str().unwrap().to_owned());
            async move {
                sleep(ms(takes)).await;
                reply.map(|status| Response::builder().status(status).body(String::new()).unwrap())
            }
        });
    let result = with_deadline(ms(1000), client.oneshot(Request::default())).await;
    let heard = result.map(|response| response.status()).map_err(|error| error.to_string());
    (stamps.entries(), heard, start.elapsed())
}

#[tokio::test(start_paused = true)]
async fn the_layer_restamps_each_attempt_and_keeps_the_last_real_error() {
    let (stamps, heard, took) = call_backend(400, Err("refused")).await;
    assert_eq!(stamps, ["1000m", "300m"]);
    assert_eq!((heard, took), (Err("refused".into()), ms(1000)));
}

#[tokio::test(start_paused = true)]
async fn the_layer_returns_the_last_response_as_soon_as_no_retry_fits() {
    let (stamps, heard, took) = call_backend(100, Ok(StatusCode::BAD_GATEWAY)).await;
    assert_eq!((stamps.len(), heard, took), (3, Ok(StatusCode::BAD_GATEWAY), ms(900)));
    assert_eq!(call_backend(100, Ok(StatusCode::OK)).await.0.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_layer_fits_inside_the_deadline_layer_on_axum() {
    let retries = ServiceBuilder::new()
        .layer(HandleErrorLayer::new(async |_: BoxError| StatusCode::GATEWAY_TIMEOUT))
        .layer(every(300).layer(UnlessOk))
        .map_err(BoxError::from);
    let app = axum::Router::new()
        .fallback(async || StatusCode::BAD_GATEWAY)
        .layer(retries)
        .layer(DeadlineLayer.max_timeout(ms(1000)));
    let (start, Ok(response)) = (Instant::now(), app.oneshot(Request::new(String::new())).await);
    assert_eq!((response.status(), start.elapsed()), (StatusCode::BAD_GATEWAY, ms(900)));
}

fn refusal() -> Fault {
    Cancelled::new(Cause::DEADLINE).record_refusal().into()
}

fn never_started(error: &BoxError) -> Option<bool> {
    Cancelled::find(error.as_ref()).map(|it| it.never_started())
}

#[tokio::test(start_paused = true)]
async fn attempts_that_the_client_refuses_unsent_do_not_hide_one_that_was_sent() {
    let client = ServiceBuilder::new()
        .layer(PropagateDeadlineLayer.reserve(ms(800)))
        .service_fn(async |_: Request<String>| Err::<Response<String>, _>("down"));
    let retry = every(300);
    let run = retry.run(|| client.clone().oneshot(Request::default()));
    assert_eq!(with_deadline(ms(1000), run).await.unwrap_err().to_string(), "down");

    let layered = ServiceBuilder::new().layer(retry.layer(UnlessOk)).service(client);
    let error = with_deadline(ms(1000), layered.oneshot(Request::default())).await.unwrap_err();
    assert_eq!(error.to_string(), "down");
}

#[tokio::test(start_paused = true)]
async fn no_refusal_hides_an_attempt_that_ran_wherever_it_comes_from() {
    // The attempt that runs is the first, the second, the third or none.
    for (runs, cleans_up) in (0..4).flat_map(|runs| [(runs, false), (runs, true)]) {
        let mut count = 0..;
        let attempt = || {
            let is_refused = count.next() != Some(runs);
            async move {
                let error = if is_refused { refusal() } else { DOWN };
                if cleans_up {
                    sleep(ms(1)).await;
                }
                Err::<(), _>(error)
            }
        };
        let result = Retry::new(repeat_n(ms(1), 2)).run(attempt).await;
        assert_eq!(result, Err(if runs < 3 { DOWN } else { refusal() }));
    }
}

#[tokio::test(start_paused = true)]
async fn an_earlier_refusal_does_not_stand_for_an_attempt_that_the_deadline_cut() {
    let mut is_first = true;
    let client =
        ServiceBuilder::new().layer(PropagateDeadlineLayer).service_fn(|_: Request<String>| {
            std::future::pending::<Result<Response<String>, BoxError>>()
        });
    let attempt = || {
        let budget = if std::mem::take(&mut is_first) { 0 } else { 5000 };
        with_deadline(ms(budget), client.clone().oneshot(Request::default()))
    };
    let error = with_deadline(ms(1000), every(10).run(attempt)).await.unwrap_err();
    assert_eq!(never_started(&error), Some(false));
}

#[tokio::test(start_paused = true)]
async fn nor_does_a_refusal_hide_a_response() {
    let call = async |refuses_after: u64| {
        let calls = Log::new();
        let backend = move |_: Request<()>| {
            calls.push(());
            let is_first = calls.entries().len() == 1;
            async move {
                if is_first {
                    return Ok(Response::builder().status(502).body(()).unwrap());
                }
                if refuses_after > 0 {
                    sleep(ms(refuses_after)).await;
                }
                Err(BoxError::from(Cancelled::new(Cause::DEADLINE).record_refusal()))
            }
        };
        let retry = Retry::new(repeat_n(ms(1), 2)).layer(UnlessOk);
        ServiceBuilder::new().layer(retry).service_fn(backend).oneshot(Request::default()).await
    };
    assert_eq!(call(0).await.unwrap().status(), 502);
    // The response is not held while another attempt waits, but it is not forgotten either.
    assert_eq!(never_started(&call(5).await.unwrap_err()), Some(false));
}

/// Retries anything, with the request's own headers.
#[derive(Clone)]
struct Always;

impl<T, E> Policy<Request<String>, T, E> for Always {
    type Future = Ready<()>;

    fn retry(&mut self, _: &mut Request<String>, _: &mut Result<T, E>) -> Option<Ready<()>> {
        Some(ready(()))
    }

    fn clone_request(&mut self, request: &Request<String>) -> Option<Request<String>> {
        Some(request.clone())
    }
}

/// The stamps that a backend sees if each call fails after 400 ms, and when its caller hears.
async fn stamps(layer: PropagateDeadlineLayer, own: Option<&str>) -> (Vec<String>, u128) {
    let (log, start) = (Log::new(), Instant::now());
    let stamps = log.clone();
    let client = ServiceBuilder::new()
        .layer(Retry::new(repeat_n(ms(300), 2)).layer(Always))
        .layer(layer)
        .service_fn(move |request: Request<String>| {
            log.push(request.headers()["grpc-timeout"].to_str().unwrap().to_owned());
            async {
                sleep(ms(400)).await;
                Err::<Response<String>, _>("down")
            }
        });
    let request =
        own.into_iter().fold(Request::builder(), |it, own| it.header("grpc-timeout", own));
    let error = client.oneshot(request.body(String::new()).unwrap()).await.unwrap_err();
    assert_eq!(error.to_string(), "down");
    (stamps.entries(), start.elapsed().as_millis())
}

#[tokio::test(start_paused = true)]
async fn a_requests_own_timeout_covers_all_of_its_attempts() {
    let cut = stamps(PropagateDeadlineLayer, Some("1S")).await;
    assert_eq!(cut, (vec!["1000m".into(), "300m".into()], 1000));
    let no_room = stamps(PropagateDeadlineLayer, Some("600m")).await;
    assert_eq!(no_room, (vec!["600m".into()], 400));
}

#[tokio::test(start_paused = true)]
async fn the_client_layers_cap_is_for_each_attempt() {
    let (stamps, _) = stamps(PropagateDeadlineLayer.max_timeout(ms(500)), None).await;
    assert_eq!(stamps, ["500m"; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_throttle_is_shared_and_stops_retries_until_calls_succeed_again() {
    let throttle = Throttle::new(4, 0.5);
    let attempts = async |result: Result<(), Fault>| {
        let (retry, log) = (every(1).throttle(throttle.clone()), Log::new());
        let attempt = || {
            log.push(());
            ready(result)
        };
        assert_eq!(retry.run(attempt).await, result);
        log.entries().len()
    };
    // Four tokens become two, and then one.
    assert_eq!((attempts(Err(DOWN)).await, attempts(Err(DOWN)).await), (2, 1));
    for _ in 0..5 {
        attempts(Ok(())).await;
    }
    assert_eq!(attempts(Err(DOWN)).await, 2);

    let layer = every(1).throttle(throttle).layer(Always);
    let calls = Log::new();
    let log = calls.clone();
    let backend = ServiceBuilder::new().layer(layer).service_fn(move |_| {
        log.push(());
        ready(Err::<(), _>(DOWN))
    });
    assert_eq!((backend.oneshot(Request::default()).await, calls.entries().len()), (Err(DOWN), 1));
}

#[tokio::test(start_paused = true)]
async fn a_wait_from_the_error_replaces_the_pause_or_ends_the_call_at_once() {
    for (retry_after, took) in [(60_000, 0), (3000, 6000)] {
        let retry = Retry::new(repeat_n(ms(1), 2));
        let start = Instant::now();
        let plain = retry.clone().retry_after(|_: &Fault| Some(ms(retry_after)));
        let result = timeout(ms(10_000), plain.run(|| ready(Err::<(), _>(DOWN)))).await;
        assert_eq!((result, start.elapsed()), (Ok(Err(DOWN)), ms(took)));

        let read = |result: &Result<Response<()>, Fault>| {
            let seconds = result.as_ref().ok()?.headers().get("retry-after")?;
            seconds.to_str().ok()?.parse().ok().map(Duration::from_secs)
        };
        let busy = move |_: Request<()>| {
            let response =
                Response::builder().status(429).header("retry-after", retry_after / 1000);
            ready(Ok(response.body(()).unwrap()))
        };
        let client = ServiceBuilder::new().layer(retry.retry_after(read).layer(UnlessOk));
        let (start, call) = (Instant::now(), client.service_fn(busy).oneshot(Request::default()));
        let status = timeout(ms(10_000), call).await.unwrap().unwrap().status();
        assert_eq!((status, start.elapsed()), (StatusCode::TOO_MANY_REQUESTS, ms(took)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_with_no_options_is_copy_and_its_futures_can_be_spawned() {
    let retry = Retry::new(tower_deadline::retry::ConstantBuilder::new());
    let attempt = async || Ok::<_, BoxError>(1);
    let run = tokio::spawn(async move { retry.run(attempt).await });
    let hedge = tokio::spawn(async move { retry.hedge(attempt).await });
    assert_eq!((run.await.unwrap().unwrap(), hedge.await.unwrap().unwrap()), (1, 1));
}

/// Hedges every 100 ms, with attempts that take so long and end so. Returns what happened and when.
async fn hedge(script: &[(u64, Result<u32, Fault>)]) -> (Result<u32, Fault>, Vec<String>) {
    let (log, start, mut steps) = (Log::new(), Instant::now(), script.iter().enumerate());
    let note = |what: String| log.push(format!("{what} at {}", start.elapsed().as_millis()));
    let attempt = || {
        let (index, &(takes, result)) = steps.next().unwrap();
        note(format!("{index} starts"));
        async move {
            let slept = until_cancelled(sleep(ms(takes))).await;
            slept.inspect_err(|error| note(format!("{index} {}", error.cause())))?;
            result.map_err(|error| if let Fault::Cancelled(_) = error { refusal() } else { error })
        }
    };
    let result = every(100).hedge_if(attempt, |&error| error == DOWN).await;
    note("over".into());
    (result, log.entries())
}

#[tokio::test(start_paused = true)]
async fn the_first_hedge_to_succeed_supersedes_the_others() {
    let (result, log) = hedge(&[(500, Ok(0)), (50, Ok(1))]).await;
    assert_eq!(log, ["0 starts at 0", "1 starts at 100", "0 superseded at 150", "over at 150"]);
    assert_eq!(result, Ok(1));
    let (result, log) = hedge(&[(120, Ok(0)), (50, Ok(1))]).await;
    assert_eq!((result, log[2].as_str()), (Ok(0), "1 superseded at 120"));
    // No hedge is sent at the instant of an answer.
    assert_eq!(hedge(&[(100, Ok(0))]).await.1, ["0 starts at 0", "over at 100"]);
}

#[tokio::test(start_paused = true)]
async fn a_failure_brings_the_next_hedge_forward_and_a_final_one_ends_the_call() {
    let denied = Err(Fault::Own("denied"));
    let (result, log) = hedge(&[(10, Err(DOWN)), (500, Ok(1)), (5, denied)]).await;
    assert_eq!(
        log[1..],
        ["1 starts at 10", "2 starts at 110", "1 superseded at 115", "over at 115"]
    );
    assert_eq!(result, denied);
    let (result, log) = hedge(&[(1000, Err(DOWN)); 5]).await;
    assert_eq!((result, log.len(), log[5].as_str()), (Err(DOWN), 6, "over at 1400"));
}

#[tokio::test(start_paused = true)]
async fn a_hedge_that_is_refused_or_cannot_fit_leaves_the_call_to_the_one_in_flight() {
    for first in [Ok(0), Err(DOWN)] {
        assert_eq!(hedge(&[(500, first), (0, Err(refusal()))]).await.0, first);
    }
    let (result, log) = with_deadline(ms(100), hedge(&[(500, Ok(0))])).await;
    assert_eq!(log, ["0 starts at 0", "0 deadline at 100", "over at 100"]);
    assert!(matches!(result, Err(Fault::Cancelled(it)) if !it.never_started()));
}

#[tokio::test(start_paused = true)]
async fn a_losers_shield_finishes_without_holding_up_the_winner() {
    let (log, start, mut takes) = (Log::new(), Instant::now(), [500, 10].into_iter());
    let attempt = || {
        let (log, takes) = (log.clone(), takes.next().unwrap());
        shield(ms(1000), async move {
            sleep(ms(takes)).await;
            log.push(takes);
        })
    };
    assert_eq!((every(100).hedge(attempt).await, start.elapsed()), (Ok(()), ms(110)));
    sleep(ms(400)).await;
    assert_eq!(log.entries(), [10, 500]);
}
