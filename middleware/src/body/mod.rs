//! What the server and the client both do to bodies.
//!
//! A handler's reply is read ahead by two frames. If that reaches its end, it stays in memory and
//! needs nothing more. A received body is not, because an early read moves HTTP/2's window updates
//! and can delay other calls. An incomplete body waits in a slot between polls, from which a
//! cancellation can drop it even if nobody is polling.

mod boxed;
pub(crate) mod errors;
mod expiry;
mod read_ahead;
mod slot;

pub(crate) use self::{
    boxed::{BoxedBody, rebox},
    expiry::{FrameClock, Next, is_last_frame, is_within_expiry_tolerance},
    read_ahead::ReadAhead,
    slot::{Releasable, Releaser, Slot},
};
