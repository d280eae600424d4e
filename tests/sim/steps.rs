//! Random calls, and what they must give.

use std::time::Duration;

use aggswitch::internals::protocol::collective::{Call, Collective, WireFormat};
use aggswitch::internals::protocol::faults::Faults;
use aggswitch::internals::protocol::host::{self, Layout};
use aggswitch::internals::protocol::reduce::{DataType, Op};
use aggswitch::internals::protocol::sim::{Error, Rack};
use aggswitch::internals::protocol::worker::{Buffers, Tensor};
use fastrand::Rng;

pub const ALL_FAULTS: Faults = Faults {
    loss: 0.05,
    duplicate: 0.05,
    reorder: 0.05,
    corrupt: 0.03,
    delay: Duration::from_micros(50),
};

/// One call, with every rank's memory.
pub struct Step {
    pub call: Call,
    pub in_place: bool,
    pub inputs: Vec<Vec<u8>>,
    pub outputs: Vec<Vec<u8>>,
}

impl Step {
    pub fn new(call: Call, workers: usize, rng: &mut Rng) -> Self {
        let block = call.count as usize * call.dtype.size();
        let (blocks_in, blocks_out) = call.collective.blocks(workers);
        let mut random = |blocks: usize| {
            let mut bytes = vec![0; blocks * block];
            rng.fill(&mut bytes);
            bytes
        };
        let inputs: Vec<_> = (0..workers).map(|_| random(blocks_in)).collect();
        let outputs = (0..workers).map(|_| random(blocks_out)).collect();
        let in_place = (blocks_in, blocks_out) == (1, 1)
            && call.collective != Collective::AllToAll
            && rng.bool();
        let outputs = if in_place { inputs.clone() } else { outputs };
        Self {
            call,
            in_place,
            inputs,
            outputs,
        }
    }

    /// What each rank must end with, worked out on whole tensors.
    pub fn expected(&self, layout: &Layout) -> Vec<Vec<u8>> {
        let (call, workers) = (self.call, self.inputs.len());
        let block = call.count as usize * call.dtype.size();
        let reduced = call.collective.reduces().then(|| self.reduced(layout));
        let of_rank = |rank: usize| match call.collective {
            Collective::Reduce if rank != usize::from(call.root) => self.outputs[rank].clone(),
            Collective::Allreduce | Collective::Reduce => reduced.clone().unwrap(),
            Collective::ReduceScatter => {
                reduced.as_ref().unwrap()[rank * block..][..block].to_vec()
            }
            Collective::Broadcast => self.inputs[usize::from(call.root)].clone(),
            Collective::Allgather => self.inputs.concat(),
            Collective::AllToAll => {
                let pieces = self
                    .inputs
                    .iter()
                    .map(|input| &input[rank * block..][..block]);
                pieces.collect::<Vec<_>>().concat()
            }
            Collective::Barrier => Vec::new(),
        };
        (0..workers).map(of_rank).collect()
    }

    fn reduced(&self, layout: &Layout) -> Vec<u8> {
        let inputs = Vec::from_iter(self.inputs.iter().map(Vec::as_slice));
        host::reduced(&self.call, layout.hosts(), &inputs)
    }
}

/// Runs `steps`, but for the ranks that are `absent`.
pub fn attempt(rack: &mut Rack, steps: &mut [Step], absent: &[usize]) -> Vec<Result<(), Error>> {
    let workers = steps[0].inputs.len();
    let mut lists: Vec<Vec<Tensor>> = (0..workers).map(|_| Vec::new()).collect();
    for step in steps {
        for (rank, (input, output)) in step.inputs.iter().zip(&mut step.outputs).enumerate() {
            let buffers = match step.in_place {
                true => Buffers::InPlace(output),
                false => Buffers::Apart(input, output),
            };
            if !absent.contains(&rank) {
                lists[rank].push(Tensor::new(step.call, rank as u16, workers, buffers).unwrap());
            }
        }
    }
    rack.run(lists)
}

pub fn verify(rack: &mut Rack, mut steps: Vec<Step>, context: impl std::fmt::Debug) {
    let layout = rack.layout();
    let expected: Vec<_> = steps.iter().map(|step| step.expected(&layout)).collect();
    for outcome in attempt(rack, &mut steps, &[]) {
        assert_eq!(outcome, Ok(()), "{context:?}");
    }
    for (step, expected) in steps.iter().zip(expected) {
        assert!(
            step.outputs == expected,
            "{} is wrong: {context:?}",
            step.call
        );
    }
}

pub fn random_call(rng: &mut Rng, workers: usize, most_bytes: usize) -> Call {
    let collective = rng.choice(Collective::ALL).unwrap();
    let dtype = rng.choice(DataType::ALL).unwrap();
    let (blocks_in, blocks_out) = collective.blocks(workers);
    let most = most_bytes / dtype.size() / blocks_in.max(blocks_out);
    let count = match rng.u8(..8) {
        _ if collective == Collective::Barrier => 0,
        small @ 0..=1 => small.into(),
        _ => rng.usize(..=most),
    };
    let mut call = Call::new(collective, dtype, count as u64);
    if collective.is_rooted() {
        call.root = rng.u16(..workers as u16);
    }
    if collective.reduces() {
        call.op = rng
            .choice(Op::ALL)
            .filter(|op| op.supports(dtype))
            .unwrap_or(Op::Sum);
        if dtype == DataType::F32 {
            call.wire = rng
                .choice([WireFormat::Exact, WireFormat::F16, WireFormat::Bf16])
                .unwrap();
        }
    }
    call
}

pub fn sum(count: u64, workers: usize) -> Vec<Step> {
    let call = Call::new(Collective::Allreduce, DataType::I32, count);
    vec![Step::new(call, workers, &mut Rng::with_seed(count))]
}

/// `AGGSWITCH_SIM_RUNS` asks for more than 400 runs.
pub fn runs() -> u64 {
    std::env::var("AGGSWITCH_SIM_RUNS").map_or(400, |runs| runs.parse().unwrap())
}
