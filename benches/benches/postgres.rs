//! Each PostgreSQL adapter beside its bare driver: the time that it adds, and how soon a statement stops.
//!
//! It needs a server: `interop-tests/postgres cargo bench --bench postgres`.

use std::{env, error::Error, sync::Arc, time::Duration};

use sqlx::{
    PgExecutor, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    time::{Instant, sleep, sleep_until},
};
use tokio_postgres::{Client, Config, NoTls};
use tower_deadline::{
    CancelScope, Cause,
    postgres::{self, Pool},
    tokio_postgres::Guard,
    with_deadline,
};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const ROUNDS: usize = 101;
const CALLS: u32 = 100;
const STOPS: usize = 13;
const SLEEP: &str = "SELECT pg_sleep(30)";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    let url = env::var("DATABASE_URL").map_err(|_| "run this through interop-tests/postgres")?;
    let options: PgConnectOptions = url.parse()?;
    let one = || PgPoolOptions::new().max_connections(1);
    let ours = Pool::connect_with(one(), options.clone()).await?;
    // Where the scheduler puts a server process changes its speed, so both sides use the same one.
    let bare: &PgPool = &ours;

    println!("One call after another, in {ROUNDS} alternating rounds of {CALLS}");
    let query = async || Ok(select(bare).await?);
    compare("one query, Pool", query, async || Ok(select(&ours).await?)).await?;
    compare("one query, closure", query, async || {
        Ok(postgres::run(bare, async |db| select(db).await).await?)
    })
    .await?;

    let three = async || {
        let mut tx = bare.begin().await?;
        for _ in 0..3 {
            select(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    };
    compare("transaction of three, Pool", three, async || {
        let mut tx = ours.begin().await?;
        for _ in 0..3 {
            select(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    })
    .await?;
    compare("transaction of three, closures", three, async || {
        let mut tx = postgres::begin(bare).await?;
        for _ in 0..3 {
            tx.run(async |db| select(db).await).await?;
        }
        Ok(tx.commit().await?)
    })
    .await?;

    let config: Config = url.parse()?;
    let (client, guard) = connect_guarded(&config).await?;
    let statement = client.lock().await.prepare("SELECT $1::int").await?;
    let query = async |client: &Client| client.query_one(&statement, &[&1]).await.map(drop);
    let bare = async || Ok(query(&*client.clone().lock_owned().await).await?);
    compare("one query, Guard", bare, async || {
        let client = guard.acquire(|| client.clone().lock_owned()).await?;
        Ok(guard.run(client, async |client| query(client).await).await??)
    })
    .await?;

    println!("Until pg_sleep(30) is gone from pg_stat_activity, in {STOPS} trials");
    let observer = PgPool::connect(&url).await?;
    report_stops("direct", &ours, &config, &observer).await?;

    let check = "ALTER ROLE CURRENT_USER SET client_connection_check_interval = 200";
    sqlx::raw_sql(check).execute(&observer).await?;
    let port = env::var("PGBOUNCER_PORT")?.parse()?;
    let mut pooled = Config::new();
    pooled.host(options.get_host()).port(port).dbname("slots_2").user(options.get_username());
    pooled.password(config.get_password().unwrap_or_default());
    let options = options.port(port).database("slots_1").statement_cache_capacity(0);
    report_stops("PgBouncer", &Pool::connect_with(one(), options).await?, &pooled, &observer).await
}

async fn connect_guarded(
    config: &Config,
) -> Outcome<(Arc<Mutex<Client>>, Guard<OwnedMutexGuard<Client>>)> {
    let (client, connection) = config.connect(NoTls).await?;
    tokio::spawn(connection);
    let guard = Guard::<OwnedMutexGuard<Client>>::new(config, NoTls, |client| client);
    Ok((Arc::new(Mutex::new(client)), guard))
}

async fn select(db: impl PgExecutor<'_>) -> sqlx::Result<()> {
    sqlx::query("SELECT $1").bind(1).fetch_one(db).await.map(drop)
}

async fn compare(
    name: &str,
    bare: impl AsyncFn() -> Outcome,
    ours: impl AsyncFn() -> Outcome,
) -> Outcome {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push((mean_time(&bare).await?, mean_time(&ours).await?));
    }
    let [_, bare, _] = quartiles(rounds.iter().map(|round| round.0.as_secs_f64() * 1e6));
    let [_, ours, _] = quartiles(rounds.iter().map(|round| round.1.as_secs_f64() * 1e6));
    let [low, ratio, high] =
        quartiles(rounds.iter().map(|round| round.1.div_duration_f64(round.0)));
    println!(
        "  {name:32} bare {bare:4.0} µs, ours {ours:4.0} µs, ratio {ratio:.3} ({low:.3} to {high:.3})"
    );
    Ok(())
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}

/// On a pool of one, this includes the time that a connection takes to return.
async fn mean_time(call: impl AsyncFn() -> Outcome) -> Outcome<Duration> {
    let started = Instant::now();
    for _ in 0..CALLS {
        // Behind the server layer, a handler has a deadline whichever pool it uses.
        with_deadline(Duration::from_secs(5), call()).await?;
    }
    Ok(started.elapsed() / CALLS)
}

async fn report_stops(route: &str, ours: &Pool, config: &Config, observer: &PgPool) -> Outcome {
    let (client, guard) = connect_guarded(config).await?;
    for cause in [Cause::DEADLINE, Cause::CALLER_GONE] {
        let mut delays = [Vec::new(), Vec::new()];
        for trial in 0..STOPS {
            // Behind PgBouncer the server checks the socket every 200 ms, so the moment must vary.
            let budget = Duration::from_millis(100 + 16 * trial as u64);
            let on_pool = sqlx::raw_sql(SLEEP).execute(ours);
            delays[0].push(time_to_stop(on_pool, observer, cause, budget).await?);
            let client = client.clone().lock_owned().await;
            let guarded = guard.run(client, async |client| client.batch_execute(SLEEP).await);
            delays[1].push(time_to_stop(guarded, observer, cause, budget).await?);
        }
        for (interface, mut delays) in ["Pool", "Guard"].into_iter().zip(delays) {
            delays.sort();
            let (median, most) = (delays[STOPS / 2], delays[STOPS - 1]);
            let cause = cause.as_str();
            println!(
                "  {route:10} {interface:8} {cause:12} median {median:.1?}, longest {most:.1?}"
            );
        }
    }
    Ok(())
}

async fn time_to_stop(
    slow: impl Future,
    observer: &PgPool,
    cause: Cause,
    budget: Duration,
) -> Outcome<Duration> {
    const SLEEPING: &str =
        "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep')";
    let is_sleeping = || sqlx::query_scalar::<_, bool>(SLEEPING).fetch_one(observer);
    let due = Instant::now() + budget;
    let scope = match cause {
        Cause::DEADLINE => CancelScope::new().child_until(due),
        _ => CancelScope::new(),
    };
    let watch = async {
        sleep(budget * 3 / 4).await;
        if !is_sleeping().await? {
            return Err("the statement had not started in time".into());
        }
        sleep_until(due).await;
        scope.cancel(cause);
        while is_sleeping().await? {}
        Ok(due.elapsed())
    };
    tokio::join!(scope.run(slow), watch).1
}
