//! Serves the metrics over HTTP.

use std::convert::Infallible;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;

use crate::server::control::Control;
use crate::server::control::access::Caller;
use crate::server::control::door::{Door, Stream};
use crate::server::status::metrics;

pub(in crate::server::control) async fn serve(control: Arc<Control>, mut door: Door) {
    loop {
        tokio::spawn(answer(Arc::clone(&control), door.accept().await));
    }
}

async fn answer(control: Arc<Control>, stream: Stream) {
    let connection = Arc::clone(&stream.connection);
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        let shown = request.headers().get(AUTHORIZATION);
        let token = shown.and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        let caller = Caller {
            connection: Arc::clone(&connection),
            token: token.map(Vec::from),
        };
        let is_scrape = request.method() == Method::GET && request.uri().path() == "/metrics";
        let control = Arc::clone(&control);
        async move { Ok::<_, Infallible>(respond(&control, &caller, is_scrape).await) }
    });
    let mut server = http1::Builder::new();
    server.keep_alive(false).max_buf_size(16 << 10);
    let _ = server.serve_connection(TokioIo::new(stream), service).await;
}

async fn respond(control: &Control, caller: &Caller, is_scrape: bool) -> Response<String> {
    let reply = |code, media_type, body: String| {
        let head = Response::builder().status(code);
        let head = head.header(CONTENT_TYPE, media_type);
        head.body(body).expect("the head is valid")
    };
    let refuse = |code, why: &str| reply(code, "text/plain", format!("{why}\n"));
    if control.check_observer(caller).is_err() {
        let why = "metrics are for the switch's own host, or for its token as a bearer token";
        return refuse(StatusCode::FORBIDDEN, why);
    } else if !is_scrape {
        return refuse(StatusCode::NOT_FOUND, "GET /metrics");
    }
    match control.status().await {
        Some(status) => reply(
            StatusCode::OK,
            metrics::CONTENT_TYPE,
            metrics::encode(status),
        ),
        None => refuse(StatusCode::SERVICE_UNAVAILABLE, "a data thread has stopped"),
    }
}
