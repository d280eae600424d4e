//! A rank's control streams, on a thread of their own, and what they say of the job's fate.

use std::net::SocketAddrV4;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::sync::{mpsc as tokio_mpsc, oneshot};
use zerocopy::{FromBytes, IntoBytes};

use super::Error;
use crate::collective::Disagreement;
use crate::control::client::{self, Closed};
use crate::control::proto::Ended;
use crate::control::proto::switch_event::Event as Reply;
use crate::control::proto::worker_event::Event;
use crate::control::{self, Secret};
use crate::text::printable;
use crate::wire::Rank;
use crate::wire::native::Mismatch;

/// How long a rank that goes waits for the switches to take its last word.
const PARTING: Duration = Duration::from_secs(2);

/// What is known of the job, beyond the data path. Reading it costs two atomic loads.
#[derive(Debug)]
pub(super) struct Fate {
    failed: AtomicBool,
    /// The fewest collectives after which a rank has left.
    left_after: AtomicU64,
    details: Mutex<Details>,
    /// What goes to each switch.
    events: Vec<tokio_mpsc::UnboundedSender<Event>>,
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

    /// Ends the job for every rank, and gives the first reason that there was.
    pub fn fail(&self, error: Error) -> Error {
        let event = match &error {
            Error::Peer { rank, .. } => relay(Some(*rank), &error),
            Error::Mismatch(disagreement) => Event::Relay(Ended {
                rank: Some(disagreement.0[1].0.into()),
                reason: error.to_string(),
                mismatch: disagreement.encode().as_bytes().into(),
            }),
            _ => Event::Fail(error.to_string()),
        };
        self.end(error, &event)
    }

    /// Ends the job because a switch has, or has gone.
    fn lose_switch(&self, reason: String) {
        let error = Error::Switch(reason);
        self.end(error.clone(), &relay(None, &error));
    }

    fn end(&self, error: Error, event: &Event) -> Error {
        let mut details = self.details();
        let first = details.error.get_or_insert(error).clone();
        if !self.failed.swap(true, Ordering::AcqRel) {
            for events in &self.events {
                let _ = events.send(event.clone());
            }
        }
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
                let mismatch = Mismatch::ref_from_bytes(&ended.mismatch).ok();
                match (mismatch.and_then(Disagreement::decode), ended.rank) {
                    (Some(disagreement), _) => _ = self.fail(Error::Mismatch(disagreement)),
                    (None, Some(rank)) => {
                        _ = self.fail(Error::Peer {
                            rank: rank as Rank,
                            reason,
                        })
                    }
                    (None, None) => self.lose_switch(reason),
                }
            }
            reply => return Some(reply),
        }
        None
    }
}

fn relay(culprit: Option<Rank>, error: &Error) -> Event {
    Event::Relay(Ended::by(culprit, error.to_string()))
}

pub(super) struct Session {
    pub fate: Arc<Fate>,
    replies: Vec<mpsc::Receiver<Reply>>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Session {
    /// Starts to connect to `switches`. Any failure becomes the job's fate.
    pub fn open(switches: &[SocketAddrV4], token: Option<&Secret>) -> Result<Self, Error> {
        let channels = switches.iter().map(|_| tokio_mpsc::unbounded_channel());
        let (events, outgoing): (_, Vec<_>) = channels.unzip();
        let fate = Arc::new(Fate {
            events,
            failed: AtomicBool::new(false),
            left_after: AtomicU64::new(u64::MAX),
            details: Mutex::default(),
        });
        let runtime = control::runtime()?;
        let (mut streams, mut tasks) = (Vec::new(), tokio::task::JoinSet::new());
        for (&address, outgoing) in switches.iter().zip(outgoing) {
            let (incoming, replies) = mpsc::channel();
            let (fate, token) = (Arc::clone(&fate), token.cloned());
            let task = async move {
                let note = |reply| _ = fate.note(reply).map(|reply| incoming.send(reply));
                match client::hold(address, token, outgoing, note).await {
                    Closed::Refused(reason) => _ = fate.fail(Error::Refused(reason)),
                    Closed::Lost(reason) => fate.lose_switch(reason),
                }
            };
            tasks.spawn_on(task, runtime.handle());
            streams.push(replies);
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
            replies: streams,
            running: Some((stop, thread)),
        })
    }

    pub fn send(&self, switch: usize, event: Event) {
        let _ = self.fate.events[switch].send(event);
    }

    pub fn send_all(&self, event: &Event) {
        (0..self.replies.len()).for_each(|switch| self.send(switch, event.clone()));
    }

    /// The next reply of a switch, if it comes within `wait`.
    pub fn reply(&self, switch: usize, wait: Duration) -> Option<Reply> {
        self.replies[switch].recv_timeout(wait).ok()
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
