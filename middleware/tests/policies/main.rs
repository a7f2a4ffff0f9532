//! Work under a deadline: scopes, blocking work, shared work, retry and admission.

#[cfg(all(feature = "axum", feature = "opentelemetry", feature = "tonic"))]
mod admission_layer;
mod blocking;
mod building_blocks;
#[cfg(all(feature = "axum", feature = "tonic"))]
mod errors;
mod finalizers;
#[cfg(all(feature = "opentelemetry", feature = "retry"))]
mod metrics;
mod quarantine;
#[cfg(feature = "rate-limit")]
mod rate_limit;
#[cfg(feature = "retry")]
mod retry;
mod scope_children;
mod scope_interrupted;
mod semaphore;
mod shared_work;
mod support;
