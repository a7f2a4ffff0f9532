//! `?` gives each policy's error the status that its docs name.

use std::io::{self, ErrorKind};

use axum::response::IntoResponse;
use tonic::{Code, Status};
use tower_deadline::{Cancelled, Cause, admission::Refused, blocking, scope};

use crate::support::ms;

fn answers<E>(error: impl Fn() -> E) -> (Code, u16, ErrorKind)
where
    E: Into<Status> + IntoResponse + Into<io::Error>,
{
    let (status, io): (Status, io::Error) = (error().into(), error().into());
    (status.code(), error().into_response().status().as_u16(), io.kind())
}

#[test]
fn refusals_are_an_expiry_or_unavailable() {
    let expired = Cancelled::new(Cause::DEADLINE);
    let (late, busy) = (
        (Code::DeadlineExceeded, 504, ErrorKind::TimedOut),
        (Code::Unavailable, 503, ErrorKind::Other),
    );
    assert_eq!(answers(|| Refused::Cancelled(expired)), late);
    assert_eq!(answers(|| Refused::TooLittleTime { remaining: ms(1), needed: ms(2) }), late);
    assert_eq!(answers(|| Refused::QueueFull), busy);
    assert_eq!(answers(|| blocking::Error::Cancelled(expired)), late);
    assert_eq!(answers(|| blocking::Error::Wedged("pdf")), busy);
    assert_eq!(Cancelled::find(&Status::from(Refused::Cancelled(expired))), Some(expired));
}

#[tokio::test]
async fn a_scope_answers_with_the_error_of_its_work_and_keeps_that_of_its_cleanup_private() {
    let fail = async |work: Result<(), Cancelled>| {
        let scope = scope::run(move |scope| async move {
            scope.defer("unlock", |_| async { Err("secret".into()) });
            work
        });
        scope.await.unwrap_err()
    };
    let expired = Err(Cancelled::new(Cause::DEADLINE));
    for (work, code, http, kind) in [
        (expired, Code::DeadlineExceeded, 504, ErrorKind::TimedOut),
        (Ok(()), Code::Internal, 500, ErrorKind::Other),
    ] {
        let status = Status::from(fail(work).await);
        assert!(status.code() == code && !status.message().contains("secret"));
        assert_eq!(fail(work).await.into_response().status(), http);
        assert_eq!(io::Error::from(fail(work).await).kind(), kind);
    }
}
