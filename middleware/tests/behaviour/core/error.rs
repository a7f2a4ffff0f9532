//! `Cancelled` and its conversions.

use std::{error::Error, fmt, io};

use tower_deadline::{Cancelled, Cause};

#[test]
fn cause_maps_to_status() {
    let cases = [
        (Cause::DEADLINE, 4, 504, io::ErrorKind::TimedOut),
        (Cause::SHUTDOWN, 14, 503, io::ErrorKind::Other),
        (Cause::CALLER_GONE, 1, 499, io::ErrorKind::Other),
        (Cause::custom("quota"), 1, 499, io::ErrorKind::Other),
    ];
    for (cause, grpc, http, kind) in cases {
        let cancelled = Cancelled::new(cause);
        assert_eq!(io::Error::from(cancelled).kind(), kind);
        let status = tonic::Status::from(cancelled);
        assert_eq!((status.code() as i32, Cancelled::find(&status)), (grpc, Some(cancelled)));
        assert_eq!(axum::response::IntoResponse::into_response(cancelled).status(), http);
    }
}

#[test]
fn find_through_transparent_wrapper() {
    /// What thiserror's `#[error(transparent)]` and anyhow's `from_boxed` make.
    #[derive(Debug)]
    struct Transparent(Box<dyn Error>);

    impl fmt::Display for Transparent {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            self.0.fmt(f)
        }
    }

    impl Error for Transparent {
        fn source(&self) -> Option<&(dyn Error + 'static)> {
            self.0.source()
        }
    }

    let cancelled = Cancelled::new(Cause::SHUTDOWN).before_start();
    for inner in [cancelled.into(), io::Error::from(cancelled).into()] {
        assert_eq!(Cancelled::find(&Transparent(inner)), Some(cancelled));
    }
    assert_eq!(Cancelled::find(&Transparent("another failure".into())), None);
}
