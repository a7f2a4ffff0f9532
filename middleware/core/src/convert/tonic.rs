//! The error as a tonic status.

use std::sync::Arc;

use tonic::Status;

use super::code::Code;
use crate::error::Cancelled;

impl From<Cancelled> for Status {
    /// The status keeps the error as its source, where [`Cancelled::find`] finds it.
    fn from(cancelled: Cancelled) -> Self {
        let code = Code::of(cancelled.cause()).grpc().into();
        let mut status = Self::new(code, cancelled.with_blame(None).to_string());
        status.set_source(Arc::new(cancelled));
        status
    }
}
