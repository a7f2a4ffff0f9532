//! The metric of the adaptive concurrency limit.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use super::metric::{Level, adjust};

/// One semaphore's part of `deadline.admission.limit`, which sums those of the whole process.
#[derive(Default)]
pub(crate) struct LimitGauge {
    reported: AtomicI64,
}

impl LimitGauge {
    pub(crate) fn set(&self, limit: usize) {
        // The cap keeps the sum of several limits from overflowing.
        let limit = i64::from(u32::try_from(limit).unwrap_or(u32::MAX));
        if self.reported.load(Relaxed) != limit {
            adjust(Level::Limit, None, limit - self.reported.swap(limit, Relaxed));
        }
    }
}

impl Drop for LimitGauge {
    fn drop(&mut self) {
        self.set(0);
    }
}
