//! Notes the budget that each call arrives with.

use std::{sync::mpsc::Sender, time::Duration};

use tonic::{Request, Response, Status};
use tower_deadline::Deadline;

use crate::proto::{Empty, backend_server};

pub struct Backend(pub Sender<(&'static str, Option<Duration>)>);

type Reply = Result<Response<Empty>, Status>;

impl Backend {
    fn note(&self, method: &'static str, request: Request<Empty>) -> Reply {
        request.metadata().get("x-client").ok_or(Status::unauthenticated("no interceptor ran"))?;
        let budget = Deadline::current().map(Deadline::remaining);
        self.0.send((method, budget)).expect("the check is listening");
        Ok(Response::new(Empty {}))
    }
}

#[tonic::async_trait]
impl backend_server::Backend for Backend {
    async fn authorize(&self, request: Request<Empty>) -> Reply {
        self.note("Authorize", request)
    }

    async fn plan(&self, request: Request<Empty>) -> Reply {
        self.note("Plan", request)
    }

    async fn scan(&self, request: Request<Empty>) -> Reply {
        self.note("Scan", request)
    }

    async fn weights(&self, request: Request<Empty>) -> Reply {
        self.note("Weights", request)
    }

    async fn audit(&self, request: Request<Empty>) -> Reply {
        self.note("Audit", request)
    }

    async fn schema(&self, request: Request<Empty>) -> Reply {
        self.note("Schema", request)
    }
}
