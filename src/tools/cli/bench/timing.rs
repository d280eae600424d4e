//! Times one call across all ranks, by the method of `bench/README.md`.

use std::time::{Duration, Instant};

use super::workload::Workload;
use crate::client::Group;
use crate::protocol::collective::Call;
use crate::protocol::reduce::Op;

const MAX_WARM_UP: usize = 50;
pub const MAX_ITERATIONS: usize = 10_000;

/// How long a call is timed for. All ranks must give the same.
#[derive(Clone, Copy)]
pub struct Effort {
    pub budget: Duration,
    pub min_iterations: usize,
}

/// What all ranks saw.
pub struct Timing {
    /// The slowest rank's seconds in each iteration, in rising order.
    pub seconds: Vec<f64>,
    /// The wrong elements, over all ranks and iterations.
    pub wrong: u64,
}

impl Timing {
    pub fn median(&self) -> f64 {
        let count = self.seconds.len();
        f64::midpoint(self.seconds[(count - 1) / 2], self.seconds[count / 2])
    }
}

pub fn measure(group: &mut Group, call: Call, effort: Effort) -> anyhow::Result<Timing> {
    let mut workload = Workload::new(call, group.rank(), group.hosts())?;
    let mut wrong = 0;
    // Gives the slowest rank's time for each of `count` calls, and for a whole iteration.
    let mut iterate = |count: usize| {
        let mut seconds = Vec::with_capacity(count + 1);
        let start = Instant::now();
        for _ in 0..count {
            let buffers = workload.prepare();
            group.barrier()?;
            let before = Instant::now();
            group.run(call, buffers)?;
            seconds.push(before.elapsed().as_secs_f64());
            // On shared cores, one rank's checking would slow another's call.
            group.barrier()?;
            wrong += workload.wrong();
        }
        seconds.push(start.elapsed().as_secs_f64() / count as f64);
        group.allreduce(&mut seconds, Op::Max)?;
        let cost = seconds.pop().expect("just pushed");
        anyhow::Ok((seconds, cost))
    };

    let budget = effort.budget.as_secs_f64();
    let (_, mut cost) = iterate(1)?;
    if cost < budget {
        (_, cost) = iterate(((budget / 5.0 / cost) as usize).clamp(1, MAX_WARM_UP))?;
    }
    let count = ((budget / cost) as usize).clamp(effort.min_iterations, MAX_ITERATIONS);
    let (mut seconds, _) = iterate(count)?;
    seconds.sort_by(f64::total_cmp);

    let mut total = [wrong];
    group.allreduce(&mut total, Op::Sum)?;
    // A switch that got the call wrong may get this sum wrong too.
    let wrong = total[0].max(wrong);
    Ok(Timing { seconds, wrong })
}
