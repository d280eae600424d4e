//! The demo where namespaces are forbidden: the same frames, through the in-process rack.

use std::time::{Instant, SystemTime};

use super::{Outcome, Plan};
use crate::client::Transport;
use crate::protocol::faults::Faults;
use crate::protocol::sim::{Options, Rack};
use crate::protocol::wire::native::{Geometry, MAX_MESSAGE};
use crate::protocol::wire::roce::PATH_MTUS;
use crate::protocol::worker::{Buffers, Tensor};
use crate::server::Recording;

pub(super) fn run(plan: &Plan) -> anyhow::Result<Outcome> {
    let roce = plan.transport == Transport::Roce;
    let mut rack = Rack::new(Options {
        workers: plan.workers,
        roce,
        geometry: Geometry::new(if roce { PATH_MTUS[0] } else { MAX_MESSAGE }, 30),
        faults: Faults::loss(plan.loss),
        ..Options::default()
    })?;
    let recording = plan.capture.as_deref().map(Recording::create).transpose()?;
    if let Some(recording) = &recording {
        let (mut tap, start) = (recording.tap(), SystemTime::UNIX_EPOCH.elapsed()?);
        rack.set_tap(move |now, frame| tap(start + now, frame));
    }

    let (mut tensors, mut verified) = (vec![vec![0; plan.size]; plan.workers], true);
    let mut allreduce = |round, size| {
        let mut lists = Vec::new();
        for (rank, tensor) in tensors.iter_mut().enumerate() {
            plan.pattern.fill(rank, round, &mut tensor[..size]);
            let buffers = Buffers::InPlace(&mut tensor[..size]);
            let tensor = Tensor::new(plan.pattern.call(size), rank as u16, plan.workers, buffers);
            lists.push(vec![tensor.map_err(anyhow::Error::msg)?]);
        }
        let start = Instant::now();
        rack.run(lists).into_iter().collect::<Result<(), _>>()?;
        let time = start.elapsed();
        verified &= tensors
            .iter()
            .all(|tensor| plan.pattern.is_sum(round, &tensor[..size]));
        anyhow::Ok(time)
    };

    allreduce(0, plan.first_size)?;
    recording.map(Recording::finish).transpose()?;
    let times = (1..=plan.rounds).map(|round| allreduce(round, plan.size));
    let times = times.collect::<Result<_, _>>()?;
    let resent = rack.stats().resent + rack.switch().counters().resent;
    Ok(Outcome {
        times,
        verified,
        resent,
    })
}
