//! What `inherit` adds to a spawn, and `inherit_fn` to a call.

use std::hint::black_box;

use tokio::task::yield_now;
use tower_deadline::{inherit, inherit_fn};

use crate::{Table, features::in_scope};

pub fn run(table: &Table) {
    for workers in [2, 1] {
        let bare = in_scope("bare", || tokio::spawn(yield_now()));
        let ours = in_scope("ours", || tokio::spawn(inherit(yield_now())));
        table.row("`inherit`, over `tokio::spawn`", workers, &bare, &[ours]);
    }
    let bare = in_scope("bare", || async { black_box(|| 1)() });
    let ours = in_scope("ours", || async { black_box(inherit_fn(|| 1))() });
    table.row("`inherit_fn`", 2, &bare, &[ours]);
}
