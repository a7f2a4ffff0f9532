//! Reads a request or a response at the drawn rate.

use std::sync::Arc;

use futures_util::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use tonic::Status;

use crate::{context::Context, scenario::Items};

/// It counts bytes, so its rate does not depend on how the transport splits them.
pub struct Reader {
    context: Arc<Context>,
    plan: Items,
    lengths: BoxStream<'static, Result<usize, Status>>,
    byte_count: usize,
    item_count: usize,
}

impl Reader {
    pub fn new(
        context: &Arc<Context>,
        plan: Items,
        lengths: impl Stream<Item = Result<usize, Status>> + Send + 'static,
    ) -> Self {
        let (context, lengths) = (context.clone(), lengths.boxed());
        Self { context, plan, lengths, byte_count: 0, item_count: 0 }
    }

    pub fn from_http(context: &Arc<Context>, plan: Items, body: axum::body::Body) -> Self {
        let lengths = body.into_data_stream().map_ok(|chunk| chunk.len());
        Self::new(context, plan, lengths.map_err(|error| Status::unknown(error.to_string())))
    }

    /// Fails with DATA_LOSS if the body ends cleanly before the item.
    pub async fn read_item(&mut self) -> Result<(), Status> {
        if self.item_count == 0 {
            self.context.sleep(self.plan.first_read_delay).await;
        }
        self.item_count += 1;
        while self.byte_count < self.item_count * self.plan.size {
            let length = self.lengths.try_next().await?;
            self.byte_count += length.ok_or_else(|| create_length_error(self.byte_count))?;
        }
        self.context.sleep(self.plan.read_interval).await;
        Ok(())
    }

    /// Fails with DATA_LOSS if the body ends cleanly at the wrong length.
    pub async fn read_to_end(&mut self) -> Result<(), Status> {
        while self.item_count < self.plan.count {
            self.read_item().await?;
        }
        while let Some(length) = self.lengths.try_next().await? {
            self.byte_count += length;
        }
        check_length(self.plan, self.byte_count)
    }
}

pub fn check_length(plan: Items, byte_count: usize) -> Result<(), Status> {
    if byte_count == plan.count * plan.size { Ok(()) } else { Err(create_length_error(byte_count)) }
}

fn create_length_error(byte_count: usize) -> Status {
    Status::data_loss(format!("the body ended at an unexpected length of {byte_count} bytes"))
}
