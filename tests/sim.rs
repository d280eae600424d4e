//! Stories in a simulated rack: real workers and the real switch, on virtual time.

use std::time::Duration;

use aggswitch::internals::protocol::collective::{Call, Collective, Disagreement, WireFormat};
use aggswitch::internals::protocol::faults::Faults;
use aggswitch::internals::protocol::reduce::{self, DataType, Op};
use aggswitch::internals::protocol::sim::{Error, Options, Rack};
use aggswitch::internals::protocol::switch::Drop;
use aggswitch::internals::protocol::wire::native::Geometry;
use aggswitch::internals::protocol::worker::{Buffers, Stall, Tensor};
use fastrand::Rng;

const ALL_FAULTS: Faults = Faults {
    loss: 0.05,
    duplicate: 0.05,
    reorder: 0.05,
    corrupt: 0.03,
    delay: Duration::from_micros(50),
};

/// One call, with every rank's memory.
struct Step {
    call: Call,
    in_place: bool,
    inputs: Vec<Vec<u8>>,
    outputs: Vec<Vec<u8>>,
}

impl Step {
    fn new(call: Call, workers: usize, rng: &mut Rng) -> Self {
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
    fn expected(&self) -> Vec<Vec<u8>> {
        let (call, workers) = (self.call, self.inputs.len());
        let block = call.count as usize * call.dtype.size();
        let reduced = call.collective.reduces().then(|| self.reduced());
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

    fn reduced(&self) -> Vec<u8> {
        let (call, mut out) = (self.call, self.inputs[0].clone());
        if call.wire == WireFormat::Exact {
            reduce::reduce(
                call.dtype,
                call.op,
                self.inputs.iter().map(Vec::as_slice),
                &mut out,
            );
            return out;
        }
        let (wire, mut sum) = (call.wire_type(), vec![0; out.len() / 2]);
        let mut halves = vec![sum.clone(); self.inputs.len()];
        for (input, half) in self.inputs.iter().zip(&mut halves) {
            reduce::narrow(wire, input, half);
        }
        reduce::reduce(wire, call.op, halves.iter().map(Vec::as_slice), &mut sum);
        reduce::widen(wire, &sum, &mut out);
        out
    }
}

/// Runs `steps`, but for the ranks that are `absent`.
fn attempt(rack: &mut Rack, steps: &mut [Step], absent: &[usize]) -> Vec<Result<(), Error>> {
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

fn verify(rack: &mut Rack, mut steps: Vec<Step>, context: impl std::fmt::Debug) {
    let expected: Vec<_> = steps.iter().map(Step::expected).collect();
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

fn random_call(rng: &mut Rng, workers: usize, most_bytes: usize) -> Call {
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

fn sum(count: u64, workers: usize) -> Vec<Step> {
    let call = Call::new(Collective::Allreduce, DataType::I32, count);
    vec![Step::new(call, workers, &mut Rng::with_seed(count))]
}

/// `AGGSWITCH_SIM_RUNS` asks for more than 400 runs.
#[test]
fn every_collective_is_exact_with_all_faults_on() {
    let runs = std::env::var("AGGSWITCH_SIM_RUNS").map_or(400, |runs| runs.parse().unwrap());
    for seed in 0..runs {
        let mut rng = Rng::with_seed(seed);
        let workers = rng.choice([1, 2, 3, 4, 5, 8, 13]).unwrap();
        let window = rng.usize(1..=12);
        let mut geometry = Geometry::new(rng.choice([512, 1024, 1471]).unwrap(), window);
        if rng.bool() {
            geometry.slots = window.next_power_of_two();
        }
        let options = Options {
            workers,
            geometry,
            seed,
            roce: rng.bool(),
            in_flight: rng.usize(1..=6),
            faults: ALL_FAULTS,
            ..Options::default()
        };
        let mut rack = Rack::new(options.clone()).unwrap();
        let steps =
            (0..6).map(|_| Step::new(random_call(&mut rng, workers, 16_000), workers, &mut rng));
        verify(&mut rack, steps.collect(), options);
    }
}

#[test]
fn a_job_of_1024_workers_is_exact_with_all_faults_on() {
    let (workers, mut rng) = (1024, Rng::with_seed(1));
    let geometry = Geometry::new(2048, 2);
    let mut rack = Rack::new(Options {
        workers,
        geometry,
        faults: ALL_FAULTS,
        ..Options::default()
    })
    .unwrap();
    let step = |collective| {
        let count = u64::from(collective != Collective::Barrier);
        Step::new(
            Call::new(collective, DataType::I16, count),
            workers,
            &mut rng,
        )
    };
    let mut steps: Vec<_> = Collective::ALL.into_iter().map(step).collect();
    steps.extend(sum(3000, workers));
    verify(&mut rack, steps, workers);
}

#[test]
fn serials_wrap_under_faults() {
    let geometry = Geometry::new(512, 64);
    let mut rack = Rack::new(Options {
        geometry,
        roce: false,
        faults: ALL_FAULTS,
        ..Options::default()
    })
    .unwrap();
    verify(&mut rack, sum(70_000 * 118, 2), "wrap");
    assert_eq!(rack.switch().counters().completed, 70_000);
}

#[test]
fn floats_have_the_same_bits_in_every_arrival_order() {
    for order in [
        [0, 1, 2],
        [0, 2, 1],
        [1, 0, 2],
        [1, 2, 0],
        [2, 0, 1],
        [2, 1, 0],
    ] {
        let mut rack = Rack::new(Options {
            workers: 3,
            ..Options::default()
        })
        .unwrap();
        for (rank, place) in (0..).zip(order) {
            let late = Faults {
                delay: Duration::from_millis(place),
                ..Faults::default()
            };
            rack.set_faults(rank, late, Faults::default());
        }
        let mut steps = [Step {
            call: Call::new(Collective::Allreduce, DataType::F32, 1),
            in_place: false,
            inputs: [1e8f32, 1.0, -1e8].map(|x| x.to_le_bytes().to_vec()).into(),
            outputs: vec![vec![9; 4]; 3],
        }];
        assert!(
            attempt(&mut rack, &mut steps, &[])
                .iter()
                .all(Result::is_ok)
        );
        assert_eq!(steps[0].outputs, [0f32.to_le_bytes(); 3], "{order:?}");
    }
}

#[test]
fn a_clean_path_sends_nothing_twice() {
    let mut rack = Rack::new(Options {
        workers: 4,
        ..Options::default()
    })
    .unwrap();
    verify(&mut rack, sum(500_000, 4), "clean");
    assert_eq!((rack.stats().resent, rack.stats().probes), (0, 0));
    assert_eq!(rack.switch().counters().drops.iter().next(), None);
}

#[test]
fn an_absent_rank_is_named_and_causes_no_storm() {
    let mut rack = Rack::new(Options {
        workers: 4,
        ..Options::default()
    })
    .unwrap();
    let outcomes = attempt(&mut rack, &mut sum(500_000, 4), &[1, 3]);
    let timeout = Err(Error::Timeout(Stall::WaitingFor(vec![1, 3])));
    assert_eq!([&outcomes[0], &outcomes[2]], [&timeout; 2]);
    assert_eq!(rack.stats().resent, 0);
    assert!(rack.stats().probes < 2 * 30 * 11, "{:?}", rack.stats());
    let oldest = rack.switch().jobs(rack.now()).remove(0).oldest.unwrap();
    assert_eq!(oldest.waiting_for, [1, 3]);
}

#[test]
fn a_rank_that_gets_no_results_is_named_by_all() {
    let mut rack = Rack::new(Options {
        workers: 3,
        ..Options::default()
    })
    .unwrap();
    rack.set_faults(1, Faults::default(), Faults::loss(1.0));
    let waiting = || Err(Error::Timeout(Stall::WaitingFor(vec![1])));
    let outcomes = attempt(&mut rack, &mut sum(500_000, 3), &[]);
    assert_eq!(
        outcomes,
        [waiting(), Err(Error::Timeout(Stall::Silence(1))), waiting()]
    );
}

#[test]
fn ranks_that_disagree_all_see_both_sides() {
    let agreed = Call::new(Collective::Reduce, DataType::F32, 3000);
    let variations = [
        Call {
            collective: Collective::Allreduce,
            ..agreed
        },
        Call {
            dtype: DataType::I32,
            ..agreed
        },
        Call {
            op: Op::Max,
            ..agreed
        },
        Call {
            wire: WireFormat::Bf16,
            ..agreed
        },
        Call { root: 1, ..agreed },
        Call {
            count: 3001,
            ..agreed
        },
        Call { count: 0, ..agreed },
    ];
    for (seed, odd) in (0..).zip(variations) {
        let mut rack = Rack::new(Options {
            workers: 3,
            faults: ALL_FAULTS,
            seed,
            ..Options::default()
        })
        .unwrap();
        let calls = [agreed, agreed, odd];
        let mut memory = calls.map(|call| vec![0; 4 * call.count as usize]);
        let lists = (0..)
            .zip(calls)
            .zip(&mut memory)
            .map(|((rank, call), data)| {
                vec![Tensor::new(call, rank, 3, Buffers::InPlace(data)).unwrap()]
            });
        for outcome in rack.run(lists.collect()) {
            let Err(Error::Mismatch(Disagreement([(_, first), second]))) = outcome else {
                panic!("{odd}: {outcome:?}");
            };
            assert_eq!((first, second), (agreed, (2, odd)));
        }
        assert_eq!(rack.switch().counters().completed, 0);
    }
}

#[test]
fn damage_is_counted_by_name() {
    for (roce, reason) in [(true, Drop::BadIcrc), (false, Drop::BadCrc)] {
        let mut rack = Rack::new(Options {
            roce,
            faults: ALL_FAULTS,
            ..Options::default()
        })
        .unwrap();
        verify(&mut rack, sum(500_000, 2), roce);
        let drops = &rack.switch().counters().drops;
        assert!(drops[reason] > 0 && drops[Drop::LateCopy] > 0, "{drops:?}");
    }
}

/// The share of `rate`, in percent, at which 8 workers reduce 2 MB.
fn goodput(options: Options, rate: u64) -> u64 {
    let geometry = Geometry::new(8972, 28);
    let mut rack = Rack::new(Options {
        workers: 8,
        roce: false,
        geometry,
        ..options
    })
    .unwrap();
    let start = rack.now();
    verify(&mut rack, sum(500_000, 8), rate);
    (100.0 * 16e6 / (rack.now() - start).as_secs_f64() / rate as f64) as u64
}

#[test]
fn goodput_by_loss_rate() {
    let link_rate = 500_000_000;
    let at = |loss| {
        goodput(
            Options {
                link_rate,
                faults: Faults::loss(loss),
                ..Options::default()
            },
            link_rate,
        )
    };
    let shares = [0.0, 0.001, 0.01, 0.05].map(at);
    let floors = [98, 90, 70, 30];
    assert!(
        shares
            .iter()
            .zip(floors)
            .all(|(&share, floor)| share >= floor),
        "{shares:?}"
    );
}

#[test]
fn a_rate_limit_holds() {
    let rate = 50_000_000;
    let share = goodput(
        Options {
            rate_limit: Some(rate),
            ..Options::default()
        },
        rate,
    );
    assert!((97..=103).contains(&share), "{share}");
}
