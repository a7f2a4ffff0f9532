//! The calls that the tour makes.

use std::{error::Error, time::Duration};

use axum::body::Body;
use http::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::time::timeout;
use tracing::{Instrument, info_span};

use crate::traces::send_context;

pub struct Scene {
    pub title: &'static str,
    budget: &'static str,
    lookup_ms: u64,
    commit_ms: u64,
    hang_up_after: Duration,
}

const ORDINARY: Scene = Scene {
    title: "In time",
    budget: "500m",
    lookup_ms: 100,
    commit_ms: 60,
    hang_up_after: Duration::MAX,
};

pub const SCENES: [Scene; 5] = [
    ORDINARY,
    Scene { title: "The last hop is too slow", lookup_ms: 5000, ..ORDINARY },
    Scene {
        title: "The caller hangs up",
        lookup_ms: 5000,
        hang_up_after: Duration::from_millis(200),
        ..ORDINARY
    },
    Scene { title: "Spent on arrival", budget: "0m", ..ORDINARY },
    Scene { title: "A commit survives", commit_ms: 540, ..ORDINARY },
];

impl Scene {
    fn url(&self, gateway: &str) -> String {
        format!("{gateway}/checkout?lookup_ms={}&commit_ms={}", self.lookup_ms, self.commit_ms)
    }

    /// Makes the call with a client that knows nothing of this library, and says what it heard.
    pub async fn play(&self, gateway: &str) -> Result<String, Box<dyn Error>> {
        let call = async {
            let request = Request::post(self.url(gateway)).header("grpc-timeout", self.budget);
            let mut request = request.body(Body::empty())?;
            send_context(request.headers_mut());
            let client = Client::builder(TokioExecutor::new()).build_http();
            Ok(match timeout(self.hang_up_after, client.request(request)).await {
                Ok(response) => response?.status().to_string(),
                Err(_) => "nothing".to_owned(),
            })
        };
        call.instrument(info_span!("caller")).await
    }

    /// The same call, for a shell.
    pub fn curl(&self, gateway: &str) -> String {
        let patience = match self.hang_up_after {
            Duration::MAX => String::new(),
            patience => format!("-m {} ", patience.as_secs_f32()),
        };
        format!("curl -X POST {patience}-H 'grpc-timeout: {}' '{}'", self.budget, self.url(gateway))
    }
}
