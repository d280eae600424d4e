//! A rank's control streams, on a thread of their own, and what they say of the job's fate.

use std::net::SocketAddrV4;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::sync::{mpsc as tokio_mpsc, oneshot};

use super::Error;
use crate::control::client::{self, Closed};
use crate::control::proto::switch_event::Event as Reply;
use crate::control::proto::worker_event::Event;
use crate::control::{self, Secret};
use crate::text::printable;
use crate::wire::Rank;

/// How long a rank that goes waits for the switches to take its last word.
const PARTING: Duration = Duration::from_secs(2);

/// What is known of the job, beyond the data path. Reading it costs two atomic loads.
#[derive(Debug)]
pub(super) struct Fate {
    failed: AtomicBool,
    /// The fewest collectives after which a rank has left.
    left_after: AtomicU64,
    details: Mutex<Details>,
}

#[derive(Debug, Default)]
struct Details {
    error: Option<Error>,
    leaver: Rank,
    absent: Vec<Rank>,
}

impl Fate {
    fn details(&self) -> MutexGuard<'_, Details> {
        self.details.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends the job for this rank, and gives the first reason that there was.
    pub fn fail(&self, error: Error) -> Error {
        let first = self.details().error.get_or_insert(error).clone();
        self.failed.store(true, Ordering::Release);
        first
    }

    /// Why the job is over, if it is.
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        match self.failed.load(Ordering::Acquire) {
            true => Err(self.details().error.clone().expect("set before the flag")),
            false => Ok(()),
        }
    }

    /// Why the collective that follows `finished` others cannot end, if it cannot.
    #[inline]
    pub fn check_collective(&self, finished: u64) -> Result<(), Error> {
        self.check()?;
        let left_after = self.left_after.load(Ordering::Acquire);
        if finished < left_after {
            return Ok(());
        }
        let rank = self.details().leaver;
        let reason = format!(
            "rank {rank} left the job after {left_after} collectives, and this one needs it"
        );
        Err(Error::Peer { rank, reason })
    }

    /// The ranks that a switch last said were not ready.
    pub fn absent(&self) -> Vec<Rank> {
        self.details().absent.clone()
    }

    /// Takes what concerns the whole job, and gives back the rest.
    fn note(&self, reply: Reply) -> Option<Reply> {
        match reply {
            Reply::Heartbeat(heartbeat) if heartbeat.absent.is_empty() => {}
            Reply::Heartbeat(heartbeat) => {
                self.details().absent = heartbeat.absent.iter().map(|&rank| rank as Rank).collect();
            }
            Reply::Left(left) => {
                let mut details = self.details();
                if left.collectives
                    < self
                        .left_after
                        .fetch_min(left.collectives, Ordering::AcqRel)
                {
                    details.leaver = left.rank as Rank;
                }
            }
            Reply::Ended(ended) => {
                let reason = printable(&ended.reason);
                self.fail(match ended.rank {
                    Some(rank) => Error::Peer {
                        rank: rank as Rank,
                        reason,
                    },
                    None => Error::Switch(reason),
                });
            }
            reply => return Some(reply),
        }
        None
    }
}

/// One switch's stream.
struct Stream {
    events: tokio_mpsc::UnboundedSender<Event>,
    replies: mpsc::Receiver<Reply>,
}

pub(super) struct Session {
    pub fate: Arc<Fate>,
    streams: Vec<Stream>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Session {
    /// Starts to connect to `switches`. Any failure becomes the job's fate.
    pub fn open(switches: &[SocketAddrV4], token: Option<&Secret>) -> Result<Self, Error> {
        let fate = Arc::new(Fate {
            failed: AtomicBool::new(false),
            left_after: AtomicU64::new(u64::MAX),
            details: Mutex::default(),
        });
        let runtime = control::runtime()?;
        let (mut streams, mut tasks) = (Vec::new(), tokio::task::JoinSet::new());
        for &address in switches {
            let (events, outgoing) = tokio_mpsc::unbounded_channel();
            let (incoming, replies) = mpsc::channel();
            let (fate, token) = (Arc::clone(&fate), token.cloned());
            let task = async move {
                let note = |reply| _ = fate.note(reply).map(|reply| incoming.send(reply));
                fate.fail(match client::hold(address, token, outgoing, note).await {
                    Closed::Refused(reason) => Error::Refused(reason),
                    Closed::Lost(reason) => Error::Switch(reason),
                });
            };
            tasks.spawn_on(task, runtime.handle());
            streams.push(Stream { events, replies });
        }
        let (stop, stopped) = oneshot::channel::<()>();
        let thread = std::thread::Builder::new()
            .name("aggswitch-ctl".into())
            .spawn(move || {
                runtime.block_on(async {
                    let _ = stopped.await;
                    // A switch closes the stream once it has the rank's last word.
                    let _ = tokio::time::timeout(PARTING, tasks.join_all()).await;
                });
            })?;
        Ok(Self {
            fate,
            streams,
            running: Some((stop, thread)),
        })
    }

    pub fn send(&self, switch: usize, event: Event) {
        let _ = self.streams[switch].events.send(event);
    }

    pub fn send_all(&self, event: &Event) {
        (0..self.streams.len()).for_each(|switch| self.send(switch, event.clone()));
    }

    /// The next reply of a switch, if it comes within `wait`.
    pub fn reply(&self, switch: usize, wait: Duration) -> Option<Reply> {
        self.streams[switch].replies.recv_timeout(wait).ok()
    }

    /// Ends the job for every rank, and gives the first reason that there was.
    pub fn fail(&self, error: Error) -> Error {
        let error = self.fate.fail(error);
        self.send_all(&Event::Fail(error.to_string()));
        error
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
