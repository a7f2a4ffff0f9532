//! One call to each function that the `clippy.toml` in the docs is to flag.

use tokio::{runtime::Handle, task::JoinSet};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tokio::spawn(async {});
    tokio::task::spawn_blocking(|| ());
    JoinSet::new().spawn(async {});
    JoinSet::new().spawn_blocking(|| ());
    Handle::current().spawn(async {});
    Handle::current().spawn_blocking(|| ());
    std::thread::spawn(|| ());
    rayon::spawn(|| ());
    rayon::ThreadPoolBuilder::new().build()?.spawn(|| ());
    Ok(())
}
