//! A worker that says whatever a test likes: on its control stream, and in datagrams.

use std::net::{SocketAddrV4, UdpSocket};
use std::sync::mpsc;
use std::thread::JoinHandle;

use aggswitch::internals::client::stream::{Closed, hold};
use aggswitch::internals::io::control::Dial;
use aggswitch::internals::io::control::proto::switch_event::Event as Reply;
use aggswitch::internals::io::control::proto::worker_event::Event;
use aggswitch::internals::io::control::proto::{Join, Ready, Register};
use aggswitch::internals::protocol::wire::Hashed;
use aggswitch::internals::protocol::wire::native::{Header, Key, Kind, Message, Outgoing};
use tokio::sync::{mpsc::UnboundedSender, oneshot};

use crate::processes::PATIENCE;

pub const READY: Ready = Ready {
    message_size: 1024,
    capacity: 64,
    batches: false,
};

/// The join of a rank with one switch, as a group makes it.
pub fn joining(job: &str, rank: u32, workers: u32) -> Join {
    Join {
        job: job.into(),
        rank,
        workers,
        stripe: "switch 1 of weights [1]".into(),
        version: Some(aggswitch::internals::io::control::proto::Version::of_worker()),
        ..Join::default()
    }
}

/// A control stream. Dropping it closes the connection, as a death does.
pub struct Stream {
    events: UnboundedSender<Event>,
    replies: mpsc::Receiver<Reply>,
    thread: JoinHandle<Option<Closed>>,
    _alive: oneshot::Sender<()>,
}

impl Stream {
    pub fn open(switch: SocketAddrV4, first: Event) -> Self {
        let (events, outgoing) = tokio::sync::mpsc::unbounded_channel();
        let ((incoming, replies), (_alive, dropped)) = (mpsc::channel(), oneshot::channel());
        events.send(first).unwrap();
        let held = async move {
            let channel = Dial::new(switch).unwrap().connect().await.unwrap();
            tokio::select! {
                closed = hold((channel, switch), None, outgoing, |reply| _ = incoming.send(reply)) => Some(closed),
                _ = dropped => None,
            }
        };
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().build().unwrap();
        let thread = std::thread::spawn(move || runtime.block_on(held));
        Self {
            events,
            replies,
            thread,
            _alive,
        }
    }

    pub fn send(&self, event: Event) {
        let _ = self.events.send(event);
    }

    /// The next reply that is no heartbeat. `None` if the stream has closed.
    pub fn reply(&self) -> Option<Reply> {
        std::iter::from_fn(|| self.replies.recv_timeout(PATIENCE).ok())
            .take(PATIENCE.as_secs() as usize)
            .find(|reply| !matches!(reply, Reply::Heartbeat(_)))
    }

    #[track_caller]
    pub fn refusal(self) -> String {
        assert_eq!(self.reply(), None);
        match self.thread.join().unwrap() {
            Some(Closed::Refused(reason)) => reason,
            other => panic!("{other:?}"),
        }
    }
}

/// A UDP rank that has joined and registered.
pub struct Rank {
    pub stream: Stream,
    pub key: Key,
    pub rank: u16,
    pub data: SocketAddrV4,
}

impl Rank {
    pub fn admitted(switch: SocketAddrV4, join: Join) -> Self {
        let rank = join.rank as u16;
        let stream = Stream::open(switch, Event::Join(join));
        let Some(Reply::Admitted(admitted)) = stream.reply() else {
            panic!("it was not admitted");
        };
        let data = SocketAddrV4::new(*switch.ip(), admitted.udp_ports[0] as u16);
        Self {
            stream,
            key: Key(admitted.key),
            rank,
            data,
        }
    }

    pub fn registered(switch: SocketAddrV4, join: Join) -> Self {
        let rank = Self::admitted(switch, join);
        rank.stream.send(Event::Register(Register::default()));
        assert!(matches!(rank.stream.reply(), Some(Reply::Registered(_))));
        rank
    }

    pub fn socket(&self) -> UdpSocket {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect(self.data).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    pub fn header(&self, kind: Kind, sequence: u64) -> Header {
        Header::new(kind, self.key, self.rank, sequence)
    }

    /// The cookie that the switch sends to `socket`.
    pub fn cookie(&self, socket: &UdpSocket) -> u64 {
        send(socket, self.header(Kind::Hello, 0), &[]);
        receive(socket, Kind::Challenge).0.sequence.get()
    }

    /// Confirms `socket`, and says that it is ready.
    pub fn get_ready(&self, socket: &UdpSocket) {
        send(socket, self.header(Kind::Confirm, self.cookie(socket)), &[]);
        receive(socket, Kind::Welcome);
        self.stream.send(Event::Ready(READY));
    }
}

pub fn send(socket: &UdpSocket, header: Header, body: &[u8]) {
    socket
        .send(&Outgoing::new(header, body).parts().concat())
        .unwrap();
}

/// The next message, which must be of this kind.
#[track_caller]
pub fn receive(socket: &UdpSocket, kind: Kind) -> (Header, Vec<u8>) {
    let mut bytes = [0; 9000];
    let len = socket.recv(&mut bytes).unwrap();
    let message = Message::parse(Hashed::new(&bytes[..len])).unwrap();
    assert_eq!(message.kind, kind);
    (*message.header, message.body.into())
}
