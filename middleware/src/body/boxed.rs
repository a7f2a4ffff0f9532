//! The boxed body types, which can hold any other body.
//!
//! So a request's body can be wrapped without changing its type, which middleware and clients
//! depend on. The type tests are resolved at compile time.

use std::{
    any::Any,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, SizeHint};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};

use super::Next;
use crate::BoxError;

/// If `*$body` has a boxed type and is not empty, replaces it with `$wrapper`, in which `$inner` is
/// the old body. A body of any other type is left as it is.
macro_rules! rebox {
    ($body:expr, |$inner:ident| $wrapper:expr) => {{
        use http_body_util::combinators::{BoxBody, UnsyncBoxBody};
        let any: &mut dyn std::any::Any = $body;
        #[cfg(feature = "tonic")]
        rebox!(@as tonic::body::Body, any, $inner, $wrapper);
        #[cfg(feature = "axum")]
        rebox!(@as axum::body::Body, any, $inner, $wrapper);
        rebox!(@as BoxBody<bytes::Bytes, $crate::BoxError>, any, $inner, $wrapper);
        rebox!(@as UnsyncBoxBody<bytes::Bytes, $crate::BoxError>, any, $inner, $wrapper);
    }};
    (@as $type:ty, $any:ident, $inner:ident, $wrapper:expr) => {
        if let Some(body) = $any.downcast_mut::<$type>()
            && !http_body::Body::is_end_stream(body)
        {
            let $inner = std::mem::take(body);
            *body = <$type>::new($wrapper);
        }
    };
}
pub(crate) use rebox;

/// Any body, behind a pointer. One that is boxed already needs no further allocation.
pub(crate) enum BoxedBody {
    #[cfg(feature = "tonic")]
    Tonic(tonic::body::Body),
    #[cfg(feature = "axum")]
    Axum(axum::body::Body),
    Unsync(UnsyncBoxBody<Bytes, BoxError>),
}

/// Evaluates `$action` with `$body` bound to the body that `$boxed` holds, whichever type it has.
macro_rules! dispatch {
    ($boxed:expr, |$body:ident| $action:expr) => {
        match $boxed {
            #[cfg(feature = "tonic")]
            BoxedBody::Tonic($body) => $action,
            #[cfg(feature = "axum")]
            BoxedBody::Axum($body) => $action,
            BoxedBody::Unsync($body) => $action,
        }
    };
}
pub(super) use dispatch;

impl BoxedBody {
    #[inline(always)]
    pub(crate) fn new<B>(body: B) -> Self
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let mut body = Some(body);
        #[cfg(feature = "tonic")]
        if let Some(body) = take_as(&mut body) {
            return Self::Tonic(body);
        }
        #[cfg(feature = "axum")]
        if let Some(body) = take_as(&mut body) {
            return Self::Axum(body);
        }
        let boxed = take_as(&mut body);
        Self::Unsync(
            boxed.unwrap_or_else(|| {
                body.expect("it was not taken").map_err(Into::into).boxed_unsync()
            }),
        )
    }
}

/// Takes the value if it is a `T`.
#[inline(always)]
fn take_as<T: 'static>(value: &mut Option<impl Any>) -> Option<T> {
    (value as &mut dyn Any).downcast_mut::<Option<T>>()?.take()
}

impl Body for BoxedBody {
    type Data = Bytes;
    type Error = BoxError;

    #[inline(always)]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        dispatch!(self.get_mut(), |body| Pin::new(body).poll_frame(cx).map_err(Into::into))
    }

    #[inline(always)]
    fn is_end_stream(&self) -> bool {
        dispatch!(self, |body| body.is_end_stream())
    }

    #[inline(always)]
    fn size_hint(&self) -> SizeHint {
        dispatch!(self, |body| body.size_hint())
    }
}
