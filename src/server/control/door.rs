//! Takes connections, and closes those that do nothing, so that strangers cannot use up the
//! switch's descriptors.
//!
//! A connection is idle unless it holds a seat in a job, a capture or a stock call. Its idleness
//! counts from its start, or from its last call that was allowed.

use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tonic::transport::server::Connected;

use crate::io::fork::Unshared;
use crate::io::owner;

/// How long a connection may be idle.
const IDLE_FOR: Duration = Duration::from_secs(15);
/// How long it has to make a call, even in a crowd.
const LEAST_STAY: Duration = Duration::from_millis(250);
/// The most idle connections: twice the largest job, whose ranks all come at once.
const MOST_IDLE: u64 = 2048;

/// What is known of a connection.
#[derive(Debug)]
pub(super) struct Connection {
    pub peer: SocketAddrV4,
    pub own: SocketAddrV4,
    user: OnceLock<Option<u32>>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    holds: usize,
    used: Instant,
    /// Dropping it closes the connection.
    open: Option<oneshot::Sender<()>>,
}

/// Keeps a connection from being idle.
#[derive(Debug)]
pub(super) struct Hold(Arc<Connection>);

impl Connection {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A host that calls one of its own addresses does so from that address.
    pub fn is_local(&self) -> bool {
        self.peer.ip().is_loopback() || self.peer.ip() == self.own.ip()
    }

    /// The caller's user, if it is on this host.
    pub fn user(&self) -> Option<u32> {
        let find = || owner::user_at(self.peer, self.own).ok();
        *self.user.get_or_init(|| self.is_local().then(find)?)
    }

    /// Notes a call that was allowed.
    pub fn touch(&self) {
        self.state().used = Instant::now();
    }

    pub fn hold(self: &Arc<Self>) -> Hold {
        self.state().holds += 1;
        Hold(Arc::clone(self))
    }

    fn idle_since(&self) -> Option<Instant> {
        let state = self.state();
        (state.holds == 0 && state.open.is_some()).then_some(state.used)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.touch();
        self.0.state().holds -= 1;
    }
}

/// A listening socket, and the connections that have come through it.
pub(super) struct Door {
    listener: Unshared<TcpListener>,
    connections: Vec<Weak<Connection>>,
}

impl Door {
    /// Takes over `listener`, inside a runtime.
    pub fn new(listener: std::net::TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        // The standard library's backlog of 128 is short of a large job's ranks, which all come at once.
        rustix::net::listen(&listener, 4096)?;
        Ok(Self {
            listener: Unshared::new(TcpListener::from_std(listener)?),
            connections: Vec::new(),
        })
    }

    /// The next connection. Running out of descriptors is waited out.
    pub async fn accept(&mut self) -> Stream {
        loop {
            let (has_room, again) = self.sweep();
            let accepted = tokio::select! {
                biased;
                accepted = self.listener.accept(), if has_room => accepted,
                () = tokio::time::sleep_until(again) => continue,
            };
            match accepted.and_then(|(stream, _)| Stream::new(stream)) {
                Ok(stream) => {
                    self.connections.push(Arc::downgrade(&stream.connection));
                    return stream;
                }
                Err(error) if error.kind() == io::ErrorKind::NotConnected => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(LEAST_STAY).await;
                }
            }
        }
    }

    /// Closes the connections that have been idle too long and, in a crowd, the idler half. Says
    /// whether there is room for another, and when to sweep again.
    fn sweep(&mut self) -> (bool, Instant) {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let most = MOST_IDLE.min(descriptors / 4) as usize;
        self.connections.retain(|weak| weak.strong_count() > 0);
        let open = self.connections.iter().filter_map(Weak::upgrade);
        let mut idle = Vec::from_iter(open.filter_map(|open| Some((open.idle_since()?, open))));
        idle.sort_by_key(|&(since, _)| since);

        let (now, mut left) = (Instant::now(), idle.len());
        let kept = if left >= most { most / 2 } else { most };
        for (since, connection) in idle {
            let until = since + if left > kept { LEAST_STAY } else { IDLE_FOR };
            if until > now {
                return (left < most, until);
            }
            connection.state().open = None;
            left -= 1;
        }
        (true, now + IDLE_FOR)
    }
}

/// A connection's bytes, which end in an error once the door has closed it.
pub(super) struct Stream {
    socket: Unshared<TcpStream>,
    pub connection: Arc<Connection>,
    closed: oneshot::Receiver<()>,
}

impl Stream {
    fn new(socket: TcpStream) -> io::Result<Self> {
        let (SocketAddr::V4(peer), SocketAddr::V4(own)) =
            (socket.peer_addr()?, socket.local_addr()?)
        else {
            unreachable!("the listener is IPv4");
        };
        socket.set_nodelay(true)?;
        let (open, closed) = oneshot::channel();
        let state = State {
            holds: 0,
            used: Instant::now(),
            open: Some(open),
        };
        let connection = Connection {
            peer,
            own,
            user: OnceLock::new(),
            state: Mutex::new(state),
        };
        Ok(Self {
            socket: Unshared::new(socket),
            connection: Arc::new(connection),
            closed,
        })
    }

    fn socket(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        match self.closed.is_terminated() || Pin::new(&mut self.closed).poll(cx).is_ready() {
            true => Err(io::ErrorKind::TimedOut.into()),
            false => Ok(Pin::new(&mut self.socket)),
        }
    }
}

impl Connected for Stream {
    type ConnectInfo = Arc<Connection>;

    fn connect_info(&self) -> Arc<Connection> {
        Arc::clone(&self.connection)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.socket(cx)?.poll_read(cx, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.socket(cx)?.poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket(cx)?.poll_shutdown(cx)
    }
}
