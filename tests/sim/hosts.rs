//! Hosts of several ranks.

use aggswitch::internals::protocol::collective::{Call, Collective, Disagreement};
use aggswitch::internals::protocol::host::Layout;
use aggswitch::internals::protocol::reduce::{DataType, Op};
use aggswitch::internals::protocol::sim::{Error, Options, Rack};
use aggswitch::internals::protocol::wire::native::Geometry;
use aggswitch::internals::protocol::worker::{Buffers, Tensor};
use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use fastrand::Rng;
use half::{bf16, f16};

use crate::steps::*;

fn options(labels: &[u16], round: usize) -> Options {
    let layout = Layout::new(labels);
    Options {
        workers: layout.hosts().len(),
        hosts: Some((layout, round)),
        ..Options::default()
    }
}

/// One host or several, uneven, and with their ranks in any order. The first two ranks share one.
fn random_labels(rng: &mut Rng) -> Vec<u16> {
    let hosts = rng.u16(1..=4);
    let mut labels = Vec::from_iter((0..rng.usize(2..=9)).map(|_| rng.u16(..hosts)));
    labels[1] = labels[0];
    rng.shuffle(&mut labels);
    labels
}

#[test]
fn every_collective_is_exact_on_mixed_layouts_with_all_faults_on() {
    for seed in 0..runs() {
        let mut rng = Rng::with_seed(seed);
        let labels = random_labels(&mut rng);
        let options = Options {
            geometry: Geometry::new(rng.choice([512, 1471]).unwrap(), rng.usize(1..=12)),
            seed,
            roce: rng.bool(),
            faults: ALL_FAULTS,
            ..options(&labels, rng.choice([64, 1000, 20_000]).unwrap())
        };
        let (mut rack, ranks) = (Rack::new(options.clone()).unwrap(), labels.len());
        let steps =
            (0..6).map(|_| Step::new(random_call(&mut rng, ranks, 16_000), ranks, &mut rng));
        verify(&mut rack, steps.collect(), options);
    }
}

/// What every rank gets from an allreduce of one value.
fn allreduce<T: Pod>(labels: &[u16], dtype: DataType, op: Op, values: &[T]) -> T {
    let mut steps = [Step {
        call: Call {
            op,
            ..Call::new(Collective::Allreduce, dtype, 1)
        },
        in_place: false,
        inputs: values.iter().map(|x| bytes_of(x).to_vec()).collect(),
        outputs: vec![vec![9; size_of::<T>()]; values.len()],
    }];
    let outcomes = attempt(
        &mut Rack::new(options(labels, 64)).unwrap(),
        &mut steps,
        &[],
    );
    let outputs = &steps[0].outputs;
    assert!(outcomes.iter().all(Result::is_ok) && outputs.iter().all(|it| it == &outputs[0]));
    pod_read_unaligned(&outputs[0])
}

#[test]
fn a_host_folds_its_ranks_in_order_and_then_the_hosts_are_folded() {
    let sum = |labels| allreduce(labels, DataType::F32, Op::Sum, &[1e8f32, 1.0, -1e8, 2.0]);
    // ((1e8 + 1) - 1e8) + 2; (1e8 + 1) + (2 - 1e8); (1e8 - 1e8) + (1 + 2).
    let layouts = [&[0, 0, 0, 0], &[0, 0, 1, 1], &[0, 1, 0, 1]];
    assert_eq!(layouts.map(|labels| sum(labels)), [2.0, 0.0, 3.0]);
    // In bf16, 256 + 1 is 256.
    let values = [256.0, 1.0, 1.0, 2.0].map(bf16::from_f32);
    let sum = allreduce(&[0, 0, 0, 1], DataType::Bf16, Op::Sum, &values);
    assert_eq!(sum.to_f32(), 260.0);
}

#[test]
fn an_average_is_that_of_all_ranks_and_does_not_overflow_on_a_host() {
    let labels = &[0, 0, 1, 0];
    assert_eq!(
        allreduce(labels, DataType::F32, Op::Avg, &[1f32, 2.0, 9.0, 4.0]),
        4.0
    );
    assert_eq!(
        allreduce(
            labels,
            DataType::F16,
            Op::Avg,
            &[f16::from_f32(60_000.0); 4]
        )
        .to_f32(),
        60_000.0
    );
    assert_eq!(
        allreduce(labels, DataType::I8, Op::Avg, &[127i8, 127, -2, 127]),
        94
    );
    assert_eq!(
        allreduce(labels, DataType::I64, Op::Avg, &[i64::MIN, i64::MIN, 1, 0]),
        i64::MIN / 2 + 1
    );
    assert_eq!(
        allreduce(labels, DataType::U64, Op::Avg, &[u64::MAX; 4]),
        u64::MAX
    );
}

#[test]
fn any_two_calls_that_differ_are_found_within_a_host_and_between_hosts() {
    for seed in 0..runs() {
        let mut rng = Rng::with_seed(seed);
        let labels = random_labels(&mut rng);
        let ranks = labels.len();
        let [agreed, other] = [(); 2].map(|()| random_call(&mut rng, ranks, 300));
        let odd = match rng.u8(..4) {
            0 => Call {
                count: other.count,
                ..agreed
            },
            1 => Call {
                dtype: other.dtype,
                ..agreed
            },
            2 => Call {
                root: rng.u16(..ranks as u16),
                ..agreed
            },
            _ => other,
        };
        // Either one rank is odd, or all those of its host are.
        let (one, whole_host) = (rng.usize(..ranks), rng.bool());
        let is_odd = |rank: usize| rank == one || whole_host && labels[rank] == labels[one];
        let calls = Vec::from_iter((0..ranks).map(|rank| if is_odd(rank) { odd } else { agreed }));
        let mut memory = Vec::from_iter(calls.iter().map(|call| {
            let (blocks_in, blocks_out) = call.collective.blocks(ranks);
            [blocks_in, blocks_out].map(|n| vec![0; n * call.count as usize * call.dtype.size()])
        }));
        let lists = (0..)
            .zip(&calls)
            .zip(&mut memory)
            .map(|((rank, &call), [input, output])| {
                Tensor::new(call, rank, ranks, Buffers::Apart(input, output))
                    .map(|tensor| vec![tensor])
            });
        let lists = lists.collect::<Result<Vec<_>, _>>();
        let Some(lists) = lists
            .ok()
            .filter(|_| calls.iter().any(|&call| call != calls[0]))
        else {
            continue;
        };
        let outcomes = Rack::new(options(&labels, 128)).unwrap().run(lists);
        let is_true = |outcome: &Result<(), Error>| match outcome {
            Err(Error::Mismatch(Disagreement(sides))) => sides
                .iter()
                .all(|&(rank, call)| calls[usize::from(rank)] == call),
            _ => false,
        };
        // The other hosts hear of a host's own disagreement from the control plane, which is not here.
        let is_waiting = |outcome: &Result<(), Error>| matches!(outcome, Err(Error::Timeout(_)));
        assert!(
            is_true(&outcomes[one]) && outcomes.iter().all(|it| is_true(it) || is_waiting(it)),
            "{labels:?}: {agreed}, {odd}: {outcomes:?}"
        );
    }
}
