//! Stories in a simulated rack: real workers and the real switch, on virtual time.

mod hosts;
mod model;
mod steps;

use std::time::Duration;

use aggswitch::internals::protocol::collective::{Call, Collective, Disagreement, WireFormat};
use aggswitch::internals::protocol::faults::Faults;
use aggswitch::internals::protocol::reduce::{DataType, Op};
use aggswitch::internals::protocol::sim::{Error, Options, Rack};
use aggswitch::internals::protocol::switch::Drop;
use aggswitch::internals::protocol::wire::native::Geometry;
use aggswitch::internals::protocol::worker::{Buffers, Stall, Tensor};
use fastrand::Rng;

use self::steps::*;

#[test]
fn every_collective_is_exact_with_all_faults_on() {
    for seed in 0..runs() {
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
