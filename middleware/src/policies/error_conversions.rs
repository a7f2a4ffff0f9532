//! Lets `?` answer a caller with a policy's error, as it does with `Cancelled`.

/// The error type needs a method `fn code(&self) -> Code`.
macro_rules! impl_error_conversions {
    ($error:ty) => {
        #[cfg(feature = "tonic")]
        impl From<$error> for tonic::Status {
            fn from(error: $error) -> Self {
                let mut status = Self::new(error.code().grpc().into(), error.to_string());
                status.set_source(std::sync::Arc::new(error));
                status
            }
        }

        #[cfg(feature = "axum")]
        impl axum::response::IntoResponse for $error {
            fn into_response(self) -> axum::response::Response {
                (self.code().http(), format!("{self}\n")).into_response()
            }
        }

        impl From<$error> for std::io::Error {
            fn from(error: $error) -> Self {
                match error.code() {
                    crate::wire::Code::Expired => Self::new(std::io::ErrorKind::TimedOut, error),
                    _ => Self::other(error),
                }
            }
        }

        impl From<crate::Cancelled> for $error {
            fn from(cancelled: crate::Cancelled) -> Self {
                Self::Cancelled(cancelled)
            }
        }
    };
}
pub(super) use impl_error_conversions;
