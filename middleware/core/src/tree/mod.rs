//! The scope tree.
//!
//! Invariants:
//!
//! - A child holds its parent strongly, and a parent holds its children weakly. So a scope that has
//!   ended still passes cancellations down, and a long-lived one keeps nothing of finished children.
//! - A node copies the earliest deadline above it, so reading one never walks the tree.
//! - A node's first cancellation is final, and is stored before anyone is woken.
//! - At most one node is locked at a time, and no listener is woken or dropped under a lock.
//! - No walk recurses, so a chain of any length is safe.

mod cancel;
mod cancellation;
mod end;
mod listeners;
mod node;
mod status;

pub use self::{cancellation::Cancellation, node::Node};
pub(crate) use self::{
    listeners::{Key, Listener},
    node::{Link, ScopeOptions},
};
