//! The control plane: gRPC joins, on a thread of their own and never on the data path.

mod access;
pub mod admin;
pub mod client;
mod discovery;
mod grant;
mod join;
pub mod registry;
pub mod stock;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::RoutesBuilder;
use tonic::transport::server::{Connected, TcpConnectInfo};

pub use self::access::Secret;
use self::admin::snapshot::History;
use self::proto::jobs_server::JobsServer;
use self::registry::Registry;
use crate::port::fork::Unshared;
use crate::server::{DataPlane, ServerOptions};

/// The messages of `proto/aggswitch.proto` and `proto/admin.proto`.
#[allow(missing_docs, clippy::all)]
pub mod proto {
    tonic::include_proto!("aggswitch.v1");
}

/// How long either end of a control stream may be silent before it counts as dead.
pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(30);
/// How often each end says that it is alive.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// The longest message that a worker may send.
const MAX_REQUEST: usize = 16 << 10;
/// The most calls at once on one connection.
const MAX_STREAMS: u32 = 200;

/// What the services of one switch share.
pub struct Control {
    /// The data threads.
    pub data: DataPlane,
    /// How the switch was started.
    pub options: ServerOptions,
    registry: Mutex<Registry>,
    history: Mutex<History>,
}

impl Control {
    pub(crate) fn new(data: DataPlane, options: ServerOptions) -> Self {
        let registry = Mutex::new(Registry::new(options.memory));
        Self {
            data,
            options,
            registry,
            history: Mutex::default(),
        }
    }

    /// The jobs and the memory budget.
    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Connected for Unshared<TcpStream> {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        TcpStream::connect_info(self)
    }
}

/// A runtime for the calling thread alone.
pub(crate) fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
}

/// Starts a thread that serves `listener` and `metrics` until it is `stopped`.
pub(crate) fn spawn(
    control: Arc<Control>,
    listener: std::net::TcpListener,
    metrics: Option<std::net::TcpListener>,
    stopped: oneshot::Receiver<()>,
) -> io::Result<JoinHandle<()>> {
    let runtime = runtime()?;
    let adopt = |listener: std::net::TcpListener| {
        listener.set_nonblocking(true)?;
        // The standard library's backlog of 128 is short of a large job's ranks, which all come at once.
        rustix::net::listen(&listener, 4096)?;
        let _inside = runtime.enter();
        TcpListener::from_std(listener).map(Unshared::new)
    };
    let listener = adopt(listener)?;
    if let Some(metrics) = metrics.map(adopt).transpose()? {
        runtime.spawn(admin::metrics::serve(Arc::clone(&control), metrics));
    }
    runtime.spawn(admin::watch::watch(Arc::clone(&control)));
    let thread = std::thread::Builder::new().name("control".into());
    thread.spawn(move || runtime.block_on(serve(control, listener, stopped)))
}

/// The next connection. Running out of descriptors is waited out.
async fn accept(listener: &TcpListener) -> Unshared<TcpStream> {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let _ = stream.set_nodelay(true);
                return Unshared::new(stream);
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(HEARTBEAT).await;
            }
        }
    }
}

async fn serve(
    control: Arc<Control>,
    listener: Unshared<TcpListener>,
    stopped: oneshot::Receiver<()>,
) {
    let (connections, incoming) = mpsc::channel::<io::Result<_>>(256);
    tokio::spawn(
        async move { while connections.send(Ok(accept(&listener).await)).await.is_ok() {} },
    );

    let jobs = JobsServer::new(join::Service(Arc::clone(&control)));
    let mut routes = RoutesBuilder::default();
    stock::add_services(&mut routes, &control);
    discovery::add_services(&mut routes, control.options.stock).await;
    let server = tonic::transport::Server::builder()
        // A connection that holds no job is closed too, once its peer has gone.
        .http2_keepalive_interval(Some(HEARTBEAT_TIMEOUT + control.options.heartbeat_timeout))
        // Left unset, tonic lifts hyper's limit.
        .max_concurrent_streams(MAX_STREAMS)
        .add_routes(routes.routes())
        .add_service(jobs.max_decoding_message_size(MAX_REQUEST))
        .add_service(admin::service(&control))
        .serve_with_incoming(ReceiverStream::new(incoming));
    tokio::select! {
        outcome = server => tracing::error!(?outcome, "the control plane stopped"),
        _ = stopped => {}
    }

    let jobs: Vec<_> = control.registry().jobs().map(|job| job.id).collect();
    for &job in &jobs {
        control.end_job(job, None, "the switch was shut down");
    }
    if !jobs.is_empty() {
        // Long enough for the reason to be written; without it workers only see the stream close.
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
