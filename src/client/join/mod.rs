//! Joining: from a [`Config`] to a place in a host's tier, and a lane through each thread of each switch.

mod paths;

use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Instant;

use tokio::task::AbortHandle;

use super::config::{Config, Interrupt};
use super::error::Error;
use super::lanes::{Lane, Lanes};
use super::link::Link;
use super::session::{CHECK_EVERY, Session};
use super::tiers::Tiers;
use crate::io::Explain;
use crate::io::control::proto::switch_event::Event as Reply;
use crate::io::control::proto::worker_event::Event;
use crate::io::control::proto::{self, Version};
use crate::io::control::{self, Secret};
use crate::io::neighbours::{self, Found};
use crate::io::shared::Handles;
use crate::protocol::host::{HostTier, Layout, Shape};
use crate::protocol::text::Ranks;
use crate::protocol::wire::Rank;
use crate::protocol::wire::native::{Geometry, Key, check_join};
use crate::protocol::worker::{Identity, Worker};

/// Joins every switch, and returns when all ranks have.
pub(super) fn join(config: &Config) -> Result<(Session, Tiers), Error> {
    if config.job.is_empty() {
        return Err(Error::Invalid(
            "nothing tells this launch from others, whose tensors it could be summed with: set AGGSWITCH_JOB on all its ranks to a name that no other launch has, or start them with torchrun, mpirun or srun".into(),
        ));
    }
    check_join(&config.job, config.rank as u64, config.workers as u64).map_err(Error::Invalid)?;
    let (names, weights): (Vec<_>, Vec<_>) = config.weighted_switches()?.into_iter().unzip();
    let addresses = names.into_iter().map(control::resolve);
    let addresses: Vec<_> = addresses
        .collect::<Result<_, _>>()
        .map_err(|error| Error::Switch(error.to_string()))?;
    let joining = Joining {
        session: Session::open(&addresses, config)?,
        config,
        began: Instant::now(),
    };
    match joining.tiers(&addresses, &weights) {
        Ok(tiers) => Ok((joining.session, tiers)),
        Err(error) => Err(joining.session.fate.fail(error)),
    }
}

/// This rank's place at one switch.
struct Place {
    address: SocketAddrV4,
    admitted: proto::Admitted,
    /// How many lanes the switches before it have.
    first_lane: usize,
    links: Vec<Box<dyn Link>>,
}

impl Place {
    fn identity(&self, rank: usize, workers: usize) -> Identity {
        Identity {
            key: Key(self.admitted.key),
            rank: rank as Rank,
            workers,
            pass: Some(self.admitted.pass),
        }
    }
}

/// This rank's host.
struct Neighbourhood {
    leader: Rank,
    handles: Arc<Handles>,
    /// In the leader, what hands them to the others.
    serving: Option<AbortHandle>,
}

impl Drop for Neighbourhood {
    fn drop(&mut self) {
        self.serving.iter().for_each(AbortHandle::abort);
    }
}

struct Joining<'a> {
    config: &'a Config,
    session: Session,
    began: Instant,
}

impl Joining<'_> {
    /// Asks every switch for a place in the job.
    fn apply(&self, addresses: &[SocketAddrV4], weights: &[u16]) -> Result<Vec<Place>, Error> {
        let Config { rank, workers, .. } = *self.config;
        for switch in 0..addresses.len() {
            let join = proto::Join {
                job: self.config.job.clone(),
                launch: self.config.launch.clone(),
                version: Some(Version::of_worker()),
                rank: rank as u32,
                workers: workers as u32,
                secret: self
                    .config
                    .secret
                    .as_ref()
                    .map_or(&[][..], Secret::expose)
                    .into(),
                stripe: format!("switch {} of weights {weights:?}", switch + 1),
            };
            self.session.send(switch, Event::Join(join));
        }

        let (mut places, mut first_lane) = (Vec::new(), 0);
        for (switch, &address) in addresses.iter().enumerate() {
            let admitted = match self.reply(switch)? {
                Reply::Admitted(admitted) if !admitted.udp_ports.is_empty() => admitted,
                _ => return Err(out_of_turn(address)),
            };
            Version::check(Some(Version::of_worker()), admitted.version.clone())
                .map_err(Error::Refused)?;
            let threads = admitted.udp_ports.len();
            places.push(Place {
                address,
                admitted,
                first_lane,
                links: Vec::new(),
            });
            first_lane += threads;
        }
        Ok(places)
    }

    /// The ranks that this one can share memory with. A job of one that names a switch means to use it.
    fn find_neighbours(&self, key: Key) -> Result<Option<Neighbourhood>, Error> {
        let config = self.config;
        let is_wanted = config.shared_memory && (config.workers > 1 || !config.shards.is_empty());
        let found =
            is_wanted.then(|| Handles::new().and_then(|own| Ok((own, neighbours::meet(key)?))));
        match found {
            Some(Ok((handles, Found::Vacancy(listener)))) => {
                let (leader, handles) = (config.rank as Rank, Arc::new(handles));
                let served = neighbours::serve(listener, key, leader, Arc::clone(&handles));
                let serving = Some(self.session.spawn(async { _ = served.await }));
                Ok(Some(Neighbourhood {
                    leader,
                    handles,
                    serving,
                }))
            }
            Some(Ok((_, Found::Leader(offer)))) => loop {
                match offer.take(CHECK_EVERY) {
                    Ok(Some((leader, handles))) => {
                        return Ok(Some(Neighbourhood {
                            leader,
                            handles: Arc::new(handles),
                            serving: None,
                        }));
                    }
                    Ok(None) if self.began.elapsed() < config.timeout => self.check()?,
                    _ => return Ok(None),
                }
            },
            _ => Ok(None),
        }
    }

    fn tiers(&self, addresses: &[SocketAddrV4], weights: &[u16]) -> Result<Tiers, Error> {
        let Config { rank, workers, .. } = *self.config;
        let mut places = self.apply(addresses, weights)?;
        let host = self.find_neighbours(Key(places[0].admitted.key))?;
        let leader = host.as_ref().map(|host| u32::from(host.leader));
        for (switch, place) in places.iter_mut().enumerate() {
            let is_leader = leader.is_none_or(|leader| leader == rank as u32);
            let targets = if is_leader {
                self.open_queue_pairs(place)?
            } else {
                Vec::new()
            };
            self.session
                .send(switch, Event::Register(proto::Register { targets, leader }));
        }
        let mut starts = Vec::new();
        for (switch, place) in places.iter_mut().enumerate() {
            match self.reply(switch)? {
                Reply::Registered(_) => self.get_ready(switch, place)?,
                reply => {
                    place.links.clear();
                    starts.push(reply);
                }
            }
        }
        for switch in starts.len()..places.len() {
            starts.push(self.reply(switch)?);
        }
        let start = |(reply, place): (Reply, &Place)| match reply {
            Reply::Start(start) if [0, workers].contains(&start.leaders.len()) => Ok(start),
            _ => Err(out_of_turn(place.address)),
        };
        let starts: Vec<_> = starts
            .into_iter()
            .zip(&places)
            .map(start)
            .collect::<Result<_, _>>()?;

        let leaders = Vec::from_iter(starts[0].leaders.iter().map(|&leader| leader as Rank));
        if leaders.is_empty() {
            return Ok(Tiers::new(
                None,
                self.lanes(places, &starts, weights, (rank, workers))?,
            ));
        }
        let layout = Layout::new(&leaders);
        let (number, hosts) = (layout.place(rank as Rank).0, layout.hosts().len());
        let shape = Shape::new(
            &layout,
            number,
            places
                .iter()
                .map(|place| place.admitted.udp_ports.len())
                .sum(),
        );
        let lanes = match hosts {
            1 => Lanes::new(Vec::new(), 1, 0),
            _ => self.lanes(places, &starts, weights, (number, hosts))?,
        };
        // A rank that shares with no other still goes round by round, as the other hosts do.
        let board = match &host {
            Some(host) => host.handles.map(shape.words(), shape.bytes()),
            None => Handles::private(shape.words(), shape.bytes()),
        };
        let board = board.explain("mapping the host's shared memory")?;
        Ok(Tiers::new(
            Some(HostTier::new(board, shape, layout, rank as Rank)),
            lanes,
        ))
    }

    /// The lanes of the links that are open, for `rank` of `workers` as the switches count them.
    fn lanes(
        &self,
        places: Vec<Place>,
        starts: &[proto::Start],
        weights: &[u16],
        (rank, workers): (usize, usize),
    ) -> Result<Lanes, Error> {
        let total_weight: u64 = weights.iter().copied().map(u64::from).sum();
        let (mut lanes, mut body_size) = (Vec::new(), usize::MAX);
        for (switch, (place, start)) in places.into_iter().zip(starts).enumerate() {
            let geometry = Geometry {
                message_size: start.message_size as usize,
                window: start.window as usize,
                slots: start.slots as usize,
            };
            geometry.check().map_err(Error::Switch)?;
            body_size = body_size.min(geometry.body_size());
            // A switch's threads share its weight, and all lanes the rate limit.
            let weight = (u64::from(weights[switch]) << 16) / place.admitted.udp_ports.len() as u64;
            let share = |rate| {
                (u128::from(rate) * u128::from(weight) / u128::from(total_weight << 16)) as u64
            };
            let identity = place.identity(rank, workers);
            lanes.extend(place.links.into_iter().map(|link| Lane {
                worker: Worker::new(identity, geometry, self.config.rate_limit.map(share)),
                link,
                weight,
                switch,
                is_blocked: false,
                rank: self.config.rank as Rank,
            }));
        }
        Ok(Lanes::new(lanes, workers, body_size))
    }

    fn check(&self) -> Result<(), Error> {
        self.session.fate.check()?;
        Interrupt::check(self.config.interrupt.as_ref())
    }

    fn reply(&self, switch: usize) -> Result<Reply, Error> {
        loop {
            if let Some(reply) = self.session.reply(switch, CHECK_EVERY) {
                return Ok(reply);
            }
            self.check()?;
            if self.began.elapsed() > self.config.timeout {
                let waiting_for = self.session.fate.absent();
                let reason = match waiting_for.is_empty() {
                    true => format!("waiting for job {:?} to start", self.config.job),
                    false => format!(
                        "waiting for {} to join job {:?}",
                        Ranks(&waiting_for),
                        self.config.job
                    ),
                };
                return Err(Error::Timeout {
                    after: self.config.timeout,
                    waiting_for,
                    reason,
                });
            }
        }
    }
}

fn out_of_turn(switch: SocketAddrV4) -> Error {
    Error::Switch(format!(
        "the switch at {switch} does not follow the join protocol"
    ))
}
