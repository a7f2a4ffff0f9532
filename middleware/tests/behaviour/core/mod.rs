//! Scopes, timeouts and tasks, without the layers.

mod cancel_scope;
mod deadline;
mod error;
mod getters;
mod nesting;
mod race;
mod shield;
mod spawn;
mod timeout;
mod timer;
mod token;
mod try_timeout;
