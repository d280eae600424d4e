//! Who is in which native job, and the memory budget that all jobs share.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Instant;

use tokio::sync::mpsc;
use tonic::Status;

use super::failures::{Failure, Failures};
use crate::io::control::Secret;
use crate::io::control::proto::switch_event::Event;
use crate::io::control::proto::{Ended, Join, SwitchEvent};
use crate::protocol::switch::{JobId, WorkerId};
use crate::protocol::wire::Rank;
use crate::protocol::wire::native::{Key, MAX_WORKERS};

/// A worker's control stream.
pub(super) type Events = mpsc::Sender<Result<SwitchEvent, Status>>;
/// Room for all that a worker is ever told but heartbeats, which are sent only into an empty queue.
pub(super) const MAX_EVENTS: usize = MAX_WORKERS + 8;

/// A worker that asks to join.
pub(super) struct Applicant {
    pub join: Join,
    pub address: IpAddr,
    /// Its user, if that is what keeps others out of its job.
    pub user: Option<u32>,
    pub events: Events,
}

/// What a rank's handshake found.
#[derive(Clone, Copy, Debug)]
pub struct Readiness {
    /// The longest message that passed.
    pub message_size: usize,
    /// How many messages it can hold.
    pub capacity: usize,
    /// Whether it speaks RoCE.
    pub roce: bool,
}

/// Whom a rank with a host tier says that it waits for.
#[derive(Debug)]
pub struct Wait {
    pub since: Instant,
    pub call: String,
    pub ranks: Vec<Rank>,
}

/// A rank that has joined.
#[derive(Debug)]
pub struct Member {
    /// Where its control stream comes from.
    pub address: IpAddr,
    /// Why its packets do not pass, as it sees it, while they do not.
    pub blocked: Option<String>,
    /// When it joined.
    pub joined: Instant,
    /// Once it has registered, the rank that leads its host, which may be itself.
    pub leader: Option<Rank>,
    /// Whether it has memory to share.
    pub shares: bool,
    /// Whether it has been told to use the data path.
    pub has_path: bool,
    pub wait: Option<Wait>,
    /// What its handshake found, once it has finished.
    pub ready: Option<Readiness>,
    /// Its control stream, until it leaves.
    events: Option<Events>,
}

impl Member {
    /// Whether it has left, cleanly.
    pub fn has_left(&self) -> bool {
        self.events.is_none()
    }

    /// Whether it has done all that it can toward the start.
    pub fn is_ready(&self) -> bool {
        self.leader.is_some() && (!self.has_path || self.ready.is_some())
    }

    pub(super) fn tell(&self, event: Event) {
        if let Some(events) = &self.events {
            let _ = events.try_send(Ok(SwitchEvent { event: Some(event) }));
        }
    }

    pub(super) fn leave(&mut self) {
        self.events = None;
    }
}

/// A native job.
#[derive(Debug)]
pub struct Job {
    /// Its number.
    pub id: JobId,
    /// Its name, as its creator gave it. It may hold any characters.
    pub name: String,
    /// Whether all its ranks have been ready.
    pub started: bool,
    /// How many hosts it has, if it has started with a host tier.
    pub hosts: Option<usize>,
    /// Its ranks.
    pub members: Vec<Option<Member>>,
    pub(super) key: Key,
    /// The fewest collectives after which a rank has left.
    pub(super) left_after: u64,
    cookie_secret: u64,
    pub(super) launch: String,
    pub(super) lock: Lock,
    stripe: String,
    protocol: u32,
}

impl Job {
    /// The ranks that are not ready or, once the job has started, those that others say they wait for
    /// and that do not wait themselves.
    pub fn absent(&self) -> Vec<Rank> {
        let waits = self
            .members
            .iter()
            .flatten()
            .filter_map(|member| member.wait.as_ref());
        let awaited = BTreeSet::from_iter(waits.flat_map(|wait| &wait.ranks));
        let is_absent = |(rank, member): &(Rank, &Option<Member>)| match member {
            Some(member) if self.started => member.wait.is_none() && awaited.contains(rank),
            Some(member) => !member.is_ready(),
            None => true,
        };
        (0..)
            .zip(&self.members)
            .filter(is_absent)
            .map(|(rank, _)| rank)
            .collect()
    }

    /// Sends `event` to every rank that is still there.
    pub(super) fn tell(&self, event: &Event) {
        self.members
            .iter()
            .flatten()
            .for_each(|member| member.tell(event.clone()));
    }

    /// Who is `rank` now, if anyone.
    fn holder(&self, rank: u32) -> Option<&Member> {
        self.members
            .get(rank as usize)?
            .as_ref()
            .filter(|member| !member.has_left())
    }

    /// Whether a rank of the job `name` of `launch` could be one of this job's.
    pub(super) fn is_called(&self, name: &str, launch: &str) -> bool {
        self.name == name && (self.launch == launch || self.launch.is_empty() || launch.is_empty())
    }
}

/// What keeps strangers out of a job.
#[derive(Clone, Debug)]
pub(super) struct Lock {
    secret: Option<Secret>,
    user: Option<u32>,
}

impl Lock {
    pub fn check(&self, name: &str, shown: &Self) -> Result<(), Status> {
        let refusal = match (&self.secret, &shown.secret) {
            (Some(secret), Some(shown)) if secret.matches(shown.expose()) => return Ok(()),
            (Some(_), _) => "has a secret, and this is not it: check AGGSWITCH_JOB_SECRET",
            // Or a stranger could create the job first, and be in it.
            (None, Some(_)) => "was created with no secret, and this rank has one",
            (None, None) if self.user == shown.user => return Ok(()),
            (None, None) => {
                "is another user's: to share a job, give all its ranks one AGGSWITCH_JOB_SECRET"
            }
        };
        Err(Status::permission_denied(format!("job {name:?} {refusal}")))
    }
}

/// The jobs of one switch.
#[derive(Debug)]
pub struct Registry {
    budget: u64,
    most_jobs: usize,
    /// The memory of every job, of either dialect, and when the job was made.
    reserved: BTreeMap<JobId, (u64, Instant)>,
    last_id: JobId,
    jobs: BTreeMap<JobId, Job>,
    failures: Failures,
}

impl Registry {
    pub(super) fn new(budget: u64, most_jobs: usize) -> Self {
        Self {
            budget,
            most_jobs,
            reserved: BTreeMap::new(),
            last_id: 0,
            jobs: BTreeMap::new(),
            failures: Failures::default(),
        }
    }

    /// The native jobs, oldest first.
    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values()
    }

    pub(super) fn job(&mut self, id: JobId) -> Option<&mut Job> {
        self.jobs.get_mut(&id)
    }

    /// The numbers of the jobs of either dialect, oldest first.
    pub(super) fn ids(&self) -> impl Iterator<Item = JobId> {
        self.reserved.keys().copied()
    }

    pub(super) fn created(&self, id: JobId) -> Option<Instant> {
        Some(self.reserved.get(&id)?.1)
    }

    /// How many jobs have ended.
    pub(super) fn ended(&self) -> u64 {
        self.last_id - self.reserved.len() as u64
    }

    pub(super) fn failures(&self) -> impl Iterator<Item = &Failure> {
        self.failures.latest()
    }

    pub(super) fn note_failure(&mut self, id: JobId, ended: &Ended) -> Option<&Job> {
        let job = self.jobs.get(&id)?;
        self.failures.note(job, ended);
        Some(job)
    }

    /// Who ended the job that this one's ranks were meant for, and how, once that is clear.
    pub(super) fn missed_failure(&mut self, id: JobId) -> Option<Ended> {
        let formed = self.created(id)?;
        self.failures.missed_by(self.jobs.get(&id)?, formed)
    }

    pub(super) fn member(&mut self, id: WorkerId) -> Option<&mut Member> {
        self.job(id.job)?.members[usize::from(id.rank)].as_mut()
    }

    /// The bytes that no job has been promised.
    pub fn free(&self) -> u64 {
        self.budget - self.reserved.values().map(|job| job.0).sum::<u64>()
    }

    /// The bytes that a job has been promised.
    pub fn reserved(&self, id: JobId) -> u64 {
        self.reserved.get(&id).map_or(0, |job| job.0)
    }

    /// Sets `bytes` aside for a new job of either dialect, and gives it a number.
    pub fn reserve(&mut self, bytes: u64) -> Result<JobId, Status> {
        if self.reserved.len() >= self.most_jobs {
            return Err(Status::resource_exhausted(format!(
                "the switch has its limit of {} jobs",
                self.most_jobs
            )));
        }
        if bytes > self.free() {
            let [needed, free, budget] =
                [bytes, self.free(), self.budget].map(|bytes| bytes as f64 / f64::from(1 << 20));
            return Err(Status::resource_exhausted(format!(
                "the job needs {needed:.1} MiB, and {free:.1} of the switch's {budget:.1} MiB are free (run --memory sets that)"
            )));
        }
        self.last_id += 1;
        self.reserved.insert(self.last_id, (bytes, Instant::now()));
        Ok(self.last_id)
    }

    /// Gives back what a job was promised beyond `bytes`.
    pub(super) fn trim(&mut self, id: JobId, bytes: u64) {
        self.reserved
            .entry(id)
            .and_modify(|(reserved, _)| *reserved = bytes.min(*reserved));
    }

    /// Gives back a job's memory and, if it is native, takes it off the list.
    pub fn release(&mut self, id: JobId) -> Option<Job> {
        self.reserved.remove(&id);
        self.jobs.remove(&id)
    }

    /// Seats a worker. Gives the job's key and cookie secret, and whether the job is new, in which
    /// case `memory` was set aside for it.
    pub(super) fn admit(
        &mut self,
        applicant: Applicant,
        memory: u64,
    ) -> Result<(WorkerId, (Key, u64), bool), Status> {
        let Applicant {
            join,
            address,
            user,
            events,
        } = applicant;
        let lock = Lock {
            secret: Secret::new(&join.secret),
            user,
        };
        let Join {
            job: name,
            rank,
            workers,
            ..
        } = &join;
        let protocol = join.version.as_ref().map_or(1, |version| version.protocol);
        // A job that has started gives up its name rank by rank, as they leave.
        let mut forming = None;
        for job in self
            .jobs
            .values()
            .filter(|job| job.is_called(name, &join.launch))
        {
            if job.started && job.holder(*rank).is_none() {
                continue;
            }
            job.lock.check(name, &lock)?;
            if let Some(holder) = job.holder(*rank) {
                let from = holder.address;
                return Err(Status::already_exists(format!(
                    "rank {rank} of job {name:?} has joined already, from {from}"
                )));
            }
            if job.members.len() != *workers as usize {
                let theirs = job.members.len();
                return Err(Status::failed_precondition(format!(
                    "job {name:?} has {theirs} workers, and rank {rank} says {workers}"
                )));
            }
            if job.protocol != protocol {
                return Err(Status::failed_precondition(format!(
                    "rank {rank} of job {name:?} speaks protocol {protocol}, and others {}: give all one version of aggswitch",
                    job.protocol
                )));
            }
            if job.stripe != join.stripe {
                return Err(Status::failed_precondition(format!(
                    "ranks of job {name:?} list their switches differently: this is {:?} for rank {rank} and {:?} for others",
                    join.stripe, job.stripe
                )));
            }
            forming = Some(job.id);
        }

        let random = || getrandom::u64().map_err(|error| Status::internal(error.to_string()));
        let (key, cookie_secret) = (Key(random()?), random()?);
        let id = forming.map_or_else(|| self.reserve(memory), Ok)?;
        let job = self.jobs.entry(id).or_insert_with(|| Job {
            id,
            name: name.clone(),
            started: false,
            hosts: None,
            protocol,
            members: (0..*workers).map(|_| None).collect(),
            key,
            left_after: u64::MAX,
            cookie_secret,
            launch: String::new(),
            lock,
            stripe: join.stripe.clone(),
        });
        if job.launch.is_empty() {
            job.launch.clone_from(&join.launch);
        }
        job.members[*rank as usize] = Some(Member {
            address,
            blocked: None,
            leader: None,
            shares: false,
            has_path: false,
            wait: None,
            joined: Instant::now(),
            ready: None,
            events: Some(events),
        });
        let rank = *rank as Rank;
        Ok((
            WorkerId { job: id, rank },
            (job.key, job.cookie_secret),
            forming.is_none(),
        ))
    }
}
