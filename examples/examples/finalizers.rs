//! A deadline stops the work, and the lock that it held is still released.

use std::{io, time::Duration};

use tokio::time::sleep;
use tower_deadline::{check, scope, with_deadline};

async fn lock() -> io::Result<u64> {
    println!("locked");
    Ok(7)
}

async fn unlock(lease: u64) -> io::Result<()> {
    // Like any outgoing call, this would be refused under the spent deadline.
    check()?;
    println!("unlocked lease {lease}");
    Ok(())
}

async fn reprice(shelf: &str, takes: Duration) -> io::Result<()> {
    sleep(takes).await;
    println!("repriced {shelf}");
    Ok(())
}

#[tokio::main]
async fn main() {
    let reprice_all = scope::run(|scope| async move {
        let release = |lease, exit| async move {
            println!("the work ended as {exit:?}");
            Ok(unlock(lease).await?)
        };
        scope.acquire(Duration::from_secs(1), lock(), "unlock", release).await?;
        scope.spawn(reprice("tea", Duration::from_millis(10)));
        scope.spawn(reprice("coffee", Duration::from_secs(60)));
        Ok(())
    });

    if let Err(error) = with_deadline(Duration::from_millis(100), reprice_all).await {
        println!("gave up: {error}");
    }
}
