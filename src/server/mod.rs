//! A running switch: its data threads and its control plane.

mod data_plane;
mod engine;
mod recording;
mod rules;
mod wrappers;

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::sync::oneshot;

pub use self::data_plane::{DEFAULT_IP, DataPlane, FramePort, MAX_THREADS};
pub use self::engine::{Engine, EngineHandle};
pub use self::recording::Recording;
pub use self::rules::FaultRule;
pub use self::wrappers::{Tap, Wrappers};
use crate::config::Config;
use crate::control::{self, Control, Secret};
use crate::port::Explain;
use crate::switch::stock::StockSpec;
use crate::switch::{DEFAULT_PORT, Fabric};
use crate::wire::Mac;

/// How a switch is connected.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Attachment {
    /// By an ordinary UDP socket at its control address. This needs no privileges.
    #[default]
    Socket,
    /// By a port of its own on this bridge.
    Bridge(String),
    /// By a packet socket on this interface, and a UDP socket at its control address.
    Interface(String),
}

/// How to run a switch.
#[derive(Clone, Debug)]
pub struct ServerOptions {
    /// How it is connected.
    pub attachment: Attachment,
    /// Its IP on the bridge or interface: by default [`DEFAULT_IP`], or the interface's own.
    pub ip: Option<Ipv4Addr>,
    /// Its MAC there: by default one made from its IP, or the interface's own.
    pub mac: Option<Mac>,
    /// Its P_Key and DSCP.
    pub fabric: Fabric,
    /// Where workers join. Port 0 is any.
    pub listen: SocketAddrV4,
    /// What a worker must show to join.
    pub token: Option<Secret>,
    /// Whether to listen beyond loopback even with no token.
    pub open: bool,
    /// Jobs that need no join. Their memory is on top of the budget.
    pub config: Option<Config>,
    /// Whether to admit stock SwitchML jobs, which have no credentials.
    pub stock: bool,
    /// For such a job, how soon after a worker's answer its resend is taken to have crossed it.
    pub resend_holdoff: Duration,
    /// The bytes that the slots of all jobs may take.
    pub memory: u64,
    /// The most bytes that a worker may have unanswered on one thread.
    pub window: usize,
    /// How long a worker may be silent before it counts as dead.
    pub heartbeat_timeout: Duration,
    /// How many data threads share each native job.
    pub threads: usize,
    /// The cores to pin them to, in turn. With none they are not pinned.
    pub cores: Vec<usize>,
    /// Where to serve Prometheus metrics. Port 0 is any.
    pub metrics: Option<SocketAddrV4>,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            attachment: Attachment::Socket,
            ip: None,
            mac: None,
            fabric: Fabric::default(),
            listen: SocketAddrV4::new(Ipv4Addr::LOCALHOST, DEFAULT_PORT),
            token: None,
            open: false,
            stock: false,
            resend_holdoff: StockSpec::DEFAULT_RESEND_HOLDOFF,
            config: None,
            memory: 2 << 30,
            window: 256 << 10,
            heartbeat_timeout: control::HEARTBEAT_TIMEOUT,
            threads: 1,
            cores: Vec::new(),
            metrics: None,
        }
    }
}

/// A switch that runs on its own threads until it is dropped, which ends its jobs.
///
/// ```
/// use aggswitch::server::Server;
///
/// let switch = Server::on_loopback()?;
/// println!("workers join at {}", switch.address());
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Server {
    address: SocketAddrV4,
    metrics_address: Option<SocketAddrV4>,
    control: Arc<Control>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    generation: u64,
}

impl Server {
    /// Starts a switch, in the calling thread's network namespace.
    pub fn start(options: ServerOptions) -> io::Result<Self> {
        let listen = options.listen;
        if !listen.ip().is_loopback() && options.token.is_none() && !options.open {
            return Err(io::Error::other(format!(
                "listening on {listen} needs a token (AGGSWITCH_TOKEN or --token-file), or --no-token to let anyone join"
            )));
        }
        let (listener, address) = bind(listen)?;
        let (metrics, metrics_address) = options.metrics.map(bind).transpose()?.unzip();
        let control = Arc::new(Control::new(DataPlane::start(&options)?, options));
        if let Some(config) = control.options.config.clone() {
            for _ in 0..config.job_count() {
                control.registry().reserve(0).map_err(io::Error::other)?;
            }
            control.data.engines[0].send(move |engine| {
                config
                    .add_jobs(&mut engine.switch)
                    .expect("the switch has no other jobs");
            });
        }
        let (stop, stopped) = oneshot::channel();
        let thread = control::spawn(Arc::clone(&control), listener, metrics, stopped)?;
        Ok(Self {
            address,
            metrics_address,
            control,
            running: Some((stop, thread)),
            generation: crate::port::fork::generation(),
        })
    }

    /// Starts a UDP switch on a free loopback port.
    pub fn on_loopback() -> io::Result<Self> {
        Self::start(ServerOptions {
            listen: SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0),
            ..ServerOptions::default()
        })
    }

    /// Where workers join.
    pub fn address(&self) -> SocketAddrV4 {
        self.address
    }

    /// Where it serves metrics, if it does.
    pub fn metrics_address(&self) -> Option<SocketAddrV4> {
        self.metrics_address
    }

    /// Its control plane, and through that its data threads.
    pub fn control(&self) -> &Arc<Control> {
        &self.control
    }

    /// Whether a native job is forming or running. A switch inside a worker's process stays until
    /// none is.
    pub fn has_jobs(&self) -> bool {
        self.control.registry().jobs().next().is_some()
    }

    /// Whether one of its threads has stopped, which only a fault in it can cause.
    pub fn has_failed(&self) -> bool {
        let control_stopped = self
            .running
            .as_ref()
            .is_none_or(|(_, thread)| thread.is_finished());
        control_stopped
            || self
                .control
                .data
                .engines
                .iter()
                .any(EngineHandle::has_stopped)
    }

    /// Replaces its fault rules. A packet gets the faults of the first rule that matches it.
    pub fn set_faults(&self, rules: &[FaultRule], seed: u64) {
        drop(self.control.set_faults(rules, seed));
    }

    /// Writes every packet to a capture at `path`, until the switch or the recording ends.
    pub fn record(&self, path: &std::path::Path) -> io::Result<Recording> {
        let recording = Recording::create(path)?;
        for engine in &self.control.data.engines {
            let tap = recording.tap();
            engine.send(|engine| engine.wrappers.add_tap(tap));
        }
        Ok(recording)
    }
}

fn bind(address: SocketAddrV4) -> io::Result<(TcpListener, SocketAddrV4)> {
    let listener = TcpListener::bind(address).explain(format_args!("listening on {address}"))?;
    let port = listener.local_addr()?.port();
    Ok((listener, SocketAddrV4::new(*address.ip(), port)))
}

impl Drop for Server {
    fn drop(&mut self) {
        let running = self.running.take();
        if self.generation != crate::port::fork::generation() {
            // A forked child has none of the threads, and must not stop the parent's.
            std::mem::forget((running, Arc::clone(&self.control)));
        } else if let Some((stop, thread)) = running {
            let _ = stop.send(());
            let _ = thread.join();
        }
    }
}
