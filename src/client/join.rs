//! Joining: from a [`Config`] to a lane through each thread of each switch.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use super::config::{Config, Interrupt, Transport};
use super::error::Error;
use super::lanes::{Lane, Lanes};
use super::session::{CHECK_EVERY, Session};
use crate::client::link::{Link, SocketLink, VerbsLink};
use crate::io::control::proto::Version;
use crate::io::control::proto::switch_event::Event as Reply;
use crate::io::control::proto::worker_event::Event;
use crate::io::control::{self, Secret, proto};
use crate::protocol::rdma_sender::RoceTarget;
use crate::protocol::text::Ranks;
use crate::protocol::wire::native::check_join;
use crate::protocol::wire::native::{FIRST_QPN, Geometry, Key};
use crate::protocol::wire::roce::Fabric;
use crate::protocol::wire::roce::Qpn;
use crate::protocol::wire::{Host, Mac, Rank};
use crate::protocol::worker::{Handshake, Identity, PathProperties, Worker};

/// How long the data path may stay silent at a join, though the control plane answers.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);

/// How long one of several places for UDP is tried, at first, before the next.
const PLACE_TIMEOUT: Duration = Duration::from_millis(250);

/// Joins every switch, and returns when all ranks have.
pub(super) fn join(config: &Config) -> Result<(Session, Lanes), Error> {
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
    match joining.lanes(&addresses, &weights) {
        Ok(lanes) => Ok((joining.session, Lanes::new(lanes, config.workers))),
        Err(error) => Err(joining.session.fate.fail(error)),
    }
}

struct Joining<'a> {
    config: &'a Config,
    session: Session,
    began: Instant,
}

impl Joining<'_> {
    fn lanes(&self, addresses: &[SocketAddrV4], weights: &[u16]) -> Result<Vec<Lane>, Error> {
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

        let (mut opened, mut count) = (Vec::new(), 0);
        for (switch, &address) in addresses.iter().enumerate() {
            let Reply::Admitted(admitted) = self.reply(switch)? else {
                return Err(out_of_turn(address));
            };
            Version::check(Some(Version::of_worker()), admitted.version.clone())
                .map_err(Error::Refused)?;
            let identity = Identity {
                key: Key(admitted.key),
                rank: rank as Rank,
                workers,
                pass: Some(admitted.pass),
            };
            let links = self.open(switch, address, &admitted, identity, count)?;
            count += links.len();
            opened.push((identity, links));
        }

        let total_weight: u64 = weights.iter().copied().map(u64::from).sum();
        let mut lanes = Vec::new();
        for (switch, (identity, links)) in opened.into_iter().enumerate() {
            let Reply::Start(start) = self.reply(switch)? else {
                return Err(out_of_turn(addresses[switch]));
            };
            let geometry = Geometry {
                message_size: start.message_size as usize,
                window: start.window as usize,
                slots: start.slots as usize,
            };
            geometry.check().map_err(Error::Switch)?;
            // A switch's threads share its weight, and all lanes the rate limit.
            let weight = (u64::from(weights[switch]) << 16) / links.len() as u64;
            let share = |rate| {
                (u128::from(rate) * u128::from(weight) / u128::from(total_weight << 16)) as u64
            };
            lanes.extend(links.into_iter().map(|link| Lane {
                worker: Worker::new(identity, geometry, self.config.rate_limit.map(share)),
                link,
                weight,
                switch,
                is_blocked: false,
            }));
        }
        Ok(lanes)
    }

    /// Opens, registers and tries a link to each thread of one switch, after `before` others.
    fn open(
        &self,
        switch: usize,
        address: SocketAddrV4,
        admitted: &proto::Admitted,
        identity: Identity,
        before: usize,
    ) -> Result<Vec<Box<dyn Link>>, Error> {
        let threads = 0..admitted.udp_ports.len();
        let source_port = |thread| {
            (self.config.source_port).map(|first| first.wrapping_add((before + thread) as u16))
        };
        let mut links = Vec::new();
        if self.config.transport != Transport::Udp {
            for thread in threads.clone() {
                links.push(open_roce(
                    self.config,
                    address,
                    admitted,
                    thread,
                    source_port(thread),
                )?);
            }
        }
        let targets = links
            .iter()
            .filter_map(|link| link.target())
            .map(describe)
            .collect();
        self.session
            .send(switch, Event::Register(proto::Register { targets }));
        if threads.is_empty() || !matches!(self.reply(switch)?, Reply::Registered(_)) {
            return Err(out_of_turn(address));
        }

        let mut ready = proto::Ready {
            message_size: u32::MAX,
            capacity: u32::MAX,
            batches: true,
        };
        for thread in threads {
            let (began, mut turn, mut opened_at) = (Instant::now(), 0, 0);
            let places = udp_places(address, admitted, thread);
            let path = loop {
                if self.config.transport == Transport::Udp {
                    // The last place gave no answer, and holds the source port.
                    links.truncate(thread);
                    let place = places[turn % places.len()];
                    turn += 1;
                    match SocketLink::udp(place, source_port(thread), admitted.dscp as u8) {
                        Ok(link) => links.push(Box::new(link)),
                        // It has no route, and another place may.
                        Err(_) if turn - opened_at < places.len() => continue,
                        Err(error) => return Err(error.into()),
                    }
                    opened_at = turn;
                }
                let patience = match links[thread].target().is_none() && places.len() > 1 {
                    true => PLACE_TIMEOUT * turn as u32,
                    false => HANDSHAKE_TIMEOUT,
                };
                let link = links[thread].as_mut();
                if let Some(path) = self.shake_hands(identity, link, address, (began, patience))? {
                    break path;
                }
            };
            let link = &mut links[thread];
            link.set_batches(path.batches);
            ready.message_size = ready.message_size.min(path.message_size as u32);
            ready.capacity = ready.capacity.min(link.capacity(path.message_size) as u32);
            ready.batches &= path.batches;
        }
        self.session.send(switch, Event::Ready(ready));
        Ok(links)
    }

    /// Tries a link. `None` if nothing at all has come within `patience`.
    fn shake_hands(
        &self,
        identity: Identity,
        link: &mut dyn Link,
        switch: SocketAddrV4,
        (first_try, patience): (Instant, Duration),
    ) -> Result<Option<PathProperties>, Error> {
        let (mut handshake, began) = (Handshake::new(identity, link.sizes()), Instant::now());
        loop {
            self.check()?;
            let mut sent = Ok(());
            handshake.transmit(began.elapsed(), |messages| sent = link.send(messages));
            sent?;
            let any = link.receive(&mut |message| handshake.receive(message))?;
            if let Some(path) = handshake.outcome() {
                return Ok(Some(path));
            }
            if first_try.elapsed() > HANDSHAKE_TIMEOUT.min(self.config.timeout) {
                let (rank, transport) = (identity.rank, self.config.transport);
                let refusal = link
                    .refusal()
                    .map(|error| format!(" (sending said: {error})"))
                    .unwrap_or_default();
                return Err(Error::Switch(format!(
                    "nothing seen from rank {rank}: it joined the switch at {switch}, but no {transport} packet gets there and back{refusal}. Check the route, the firewall and the MTU, and for RoCE the GID and P_Key"
                )));
            }
            if began.elapsed() > patience && !handshake.has_heard() {
                return Ok(None);
            }
            if !any && let Some(descriptor) = link.prepare_to_wait()? {
                let wait = handshake.deadline().saturating_sub(began.elapsed());
                crate::io::wait([descriptor].into_iter(), wait.min(CHECK_EVERY))?;
            }
        }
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

/// Where a thread of the switch that was reached at `called` may take UDP, the likeliest first.
///
/// The switch knows only its own addresses. Behind a published port, the one that was called stands
/// for that of its control plane, and its UDP ports are probably published beside it.
fn udp_places(
    called: SocketAddrV4,
    admitted: &proto::Admitted,
    thread: usize,
) -> Vec<SocketAddrV4> {
    let (ip, port) = (
        Ipv4Addr::from_bits(admitted.udp_ip),
        admitted.udp_ports[thread] as u16,
    );
    let shifted = port.wrapping_add(called.port().wrapping_sub(admitted.control_port as u16));
    let control = Ipv4Addr::from_bits(admitted.control_ip);
    let published = [shifted, port].map(|port| SocketAddrV4::new(*called.ip(), port));
    let own = SocketAddrV4::new(if ip.is_unspecified() { control } else { ip }, port);
    let mut places = if called == SocketAddrV4::new(control, admitted.control_port as u16) {
        vec![own]
    } else if *own.ip() == control {
        [&published[..], &[own]].concat()
    } else {
        [&[own], &published[..]].concat()
    };
    // Another host's loopback address is this one's.
    places.retain(|place| called.ip().is_loopback() || !place.ip().is_loopback());
    places.dedup();
    if places.is_empty() {
        published.into()
    } else {
        places
    }
}

fn open_roce(
    config: &Config,
    control: SocketAddrV4,
    admitted: &proto::Admitted,
    thread: usize,
    source_port: Option<u16>,
) -> Result<Box<dyn Link>, Error> {
    let dscp = admitted.dscp as u8;
    let Some(roce) = &admitted.roce else {
        return Err(Error::Refused(format!(
            "the switch at {control} serves only UDP: RoCE needs it to run with --bridge or --iface"
        )));
    };
    let switch = Host {
        mac: Mac(roce
            .mac
            .as_slice()
            .try_into()
            .map_err(|_| out_of_turn(control))?),
        ip: Ipv4Addr::from_bits(roce.ip),
    };
    let qpn = Qpn::wrapping(FIRST_QPN.get() + thread as u32);
    let fabric = Fabric {
        partition_key: roce.partition_key as u16,
        dscp,
    };
    if config.transport == Transport::Verbs {
        let device = config.device.as_deref();
        return Ok(Box::new(VerbsLink::open(
            device,
            (switch.ip, qpn),
            fabric,
            source_port,
        )?));
    }
    Ok(Box::new(SocketLink::roce(
        switch,
        qpn,
        fabric,
        source_port,
    )?))
}

fn describe(target: RoceTarget) -> proto::RoceTarget {
    proto::RoceTarget {
        qpn: target.queue_pair.qpn.get(),
        psn: target.queue_pair.psn.get(),
        source_port: target.queue_pair.source_port.unwrap_or(0).into(),
        rkey: target.rkey,
        address: target.address,
        entries: target.entries,
        stride: target.stride,
    }
}

fn out_of_turn(switch: SocketAddrV4) -> Error {
    Error::Switch(format!(
        "the switch at {switch} does not follow the join protocol"
    ))
}
