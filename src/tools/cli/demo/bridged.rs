//! The demo on a real bridge: a thread for each worker, each in a network namespace of its own.

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use super::{Outcome, Plan};
use crate::client::{Config, Group};
use crate::protocol::faults::Faults;
use crate::protocol::reduce::Op;
use crate::protocol::worker::Buffers;
use crate::server::{Attachment, FaultRule, Recording, Server, ServerOptions};
use crate::tools::lab::{Host, Rack, RackOptions};

pub(super) fn run(plan: &Plan) -> anyhow::Result<Outcome> {
    let rack = Rack::new(plan.workers, RackOptions::default())?;
    let options = ServerOptions {
        attachment: Attachment::Bridge(Rack::BRIDGE.into()),
        ip: Some(Rack::SWITCH_IP),
        listen: SocketAddrV4::new(Rack::BRIDGE_IP, crate::protocol::wire::native::DEFAULT_PORT),
        // Only this process is in the rack.
        open: true,
        ..ServerOptions::default()
    };
    let server = rack.namespace().run(|| Server::start(options))?;
    if plan.loss > 0.0 {
        let faults = Faults::loss(plan.loss);
        server.set_faults(
            &[FaultRule {
                faults,
                ..FaultRule::default()
            }],
            1,
        );
    }
    let recording = plan
        .capture
        .as_deref()
        .map(|path| server.record(path))
        .transpose()?;

    let mut outcomes = std::thread::scope(|scope| {
        let start = |(rank, host)| {
            let (address, recording) = (server.address(), recording.clone().filter(|_| rank == 0));
            scope.spawn(move || worker(plan, rank, host, address, recording))
        };
        let threads: Vec<_> = rack.hosts().iter().enumerate().map(start).collect();
        let ends = threads
            .into_iter()
            .map(|thread| thread.join().expect("a worker panicked"));
        ends.collect::<anyhow::Result<Vec<_>>>()
    })?;

    let totals = crate::io::control::runtime()?.block_on(server.data_plane().totals());
    let answers = totals.iter().flatten().map(|totals| totals.counters.resent);
    Ok(Outcome {
        verified: outcomes.iter().all(|outcome| outcome.verified),
        resent: outcomes
            .iter()
            .map(|outcome| outcome.resent)
            .chain(answers)
            .sum(),
        times: outcomes.swap_remove(0).times,
    })
}

fn worker(
    plan: &Plan,
    rank: usize,
    host: &Host,
    switch: SocketAddrV4,
    recording: Option<Recording>,
) -> anyhow::Result<Outcome> {
    host.namespace().enter()?;
    let mut config = Config::new(switch, "demo", rank, plan.workers);
    (config.transport, config.timeout) = (plan.transport, Duration::from_secs(60));
    let mut group = Group::join(&config)?;
    let (mut tensor, mut verified) = (vec![0; plan.size], true);
    let mut allreduce = |round, size| {
        let tensor = &mut tensor[..size];
        plan.pattern.fill(rank, round, tensor);
        group.barrier()?;
        let start = Instant::now();
        group.run(plan.pattern.call(size), Buffers::InPlace(tensor))?;
        // This also keeps the ranks that are done from checking while others still work.
        let mut slowest = [start.elapsed().as_secs_f64()];
        group.allreduce(&mut slowest, Op::Max)?;
        verified &= plan.pattern.is_sum(round, tensor);
        anyhow::Ok(Duration::from_secs_f64(slowest[0]))
    };

    allreduce(0, plan.first_size)?;
    recording.map(Recording::finish).transpose()?;
    let times = (1..=plan.rounds).map(|round| allreduce(round, plan.size));
    let times = times.collect::<Result<_, _>>()?;
    let resent = group.stats()?.resent;
    Ok(Outcome {
        times,
        verified,
        resent,
    })
}
