//! The gRPC services of the examples, tests and benchmarks.

/// A service with one method of each kind.
#[allow(missing_docs, reason = "generated")]
pub mod probe {
    tonic::include_proto!("probe");
}

/// The two services behind the tour's gateway.
#[allow(missing_docs, reason = "generated")]
pub mod shop {
    tonic::include_proto!("shop");
}

/// The encoded descriptors of every service here, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
