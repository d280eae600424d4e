//! The Rust API, over loopback.

use std::net::SocketAddrV4;

use aggswitch::server::ServerOptions;
use aggswitch::{Error, Group, Op, Server, WireFormat};

use crate::harness::{check_sum, config, job_status, ranks};

fn on_loopback<T: Send>(workers: usize, work: impl Fn(Group) -> T + Sync) -> Vec<T> {
    let server = Server::on_loopback().unwrap();
    ranks(workers, |rank| {
        work(Group::join(&config(server.address(), rank, workers)).unwrap())
    })
}

/// Runs every collective on blocks of `count`, in a job of three.
pub fn check_every_collective(group: &mut Group, count: usize) {
    let rank = group.rank() as u64;
    let block = |owner: u64, scale: u64| (0..count as u64).map(move |i| scale * i + owner);
    let blocks =
        |of: &dyn Fn(u64) -> u64, scale| Vec::from_iter((0..3).flat_map(|r| block(of(r), scale)));
    let own = Vec::from_iter(block(rank, 1));

    let mut data = vec![7; count];
    group.allreduce_into(&own, &mut data, Op::Sum).unwrap();
    assert!(data.iter().copied().eq(block(3, 3)));

    data.clone_from(&own);
    group.reduce(&mut data, Op::Max, 1).unwrap();
    assert!(
        data.iter()
            .copied()
            .eq(block(if rank == 1 { 2 } else { rank }, 1))
    );

    data.clone_from(&own);
    group.broadcast(&mut data, 2).unwrap();
    assert!(data.iter().copied().eq(block(2, 1)));

    let mut all = vec![7; 3 * count];
    group.allgather(&own, &mut all).unwrap();
    assert!(all == blocks(&|r| r, 1));

    let for_each = blocks(&|to| 10 * rank + to, 1);
    group.reduce_scatter(&for_each, &mut data, Op::Sum).unwrap();
    assert!(data.iter().copied().eq(block(30 + 3 * rank, 3)));

    group.all_to_all(&for_each, &mut all).unwrap();
    assert!(all == blocks(&|from| 10 * from + rank, 1));
    group.barrier().unwrap();
}

#[test]
fn every_collective_at_lengths_from_zero() {
    on_loopback(3, |mut group| {
        for count in [0, 1, 1116, 1117, 1118, 100_003] {
            check_every_collective(&mut group, count);
        }
    });
}

#[test]
fn a_job_stripes_over_switches_by_weight_and_over_their_threads() {
    let start = |threads| {
        let listen = SocketAddrV4::new([127, 0, 0, 1].into(), 0);
        Server::start(ServerOptions {
            listen,
            threads,
            ..ServerOptions::default()
        })
        .unwrap()
    };
    let (light, heavy) = (start(1), start(2));
    let switches = format!("{},{}=4", light.address(), heavy.address());
    ranks(3, |rank| {
        let mut group = Group::join(&config(&switches, rank, 3)).unwrap();
        // 500 full messages.
        check_sum(&mut group, 500 * 8936 / 4);
        let completed = |server| Vec::from_iter(job_status(server).iter().map(|job| job.completed));
        assert_eq!(
            (completed(&light), completed(&heavy)),
            (vec![100], vec![200, 200])
        );
        group.barrier().unwrap();
        for count in [0, 5, 7001, 100_003] {
            check_every_collective(&mut group, count);
        }
    });
}

#[test]
fn ranks_that_disagree_across_stripes_all_get_both_sides() {
    let servers = [(); 2].map(|()| Server::on_loopback().unwrap());
    let switches = format!("{},{}", servers[0].address(), servers[1].address());
    let errors = ranks(3, |rank| {
        let mut group = Group::join(&config(&switches, rank, 3)).unwrap();
        let error = group.allreduce(
            &mut vec![0f32; if rank == 2 { 1 } else { 1 << 20 }],
            Op::Sum,
        );
        assert_eq!(group.barrier(), error);
        error.unwrap_err().to_string()
    });
    for error in errors {
        assert!(error.contains("allreduce(1048576 x f32, sum)"), "{error}");
        assert!(
            error.contains("rank 2 called allreduce(1 x f32, sum)"),
            "{error}"
        );
    }
}

#[test]
fn started_collectives_keep_the_programs_order() {
    on_loopback(2, |mut group| {
        let handles: Vec<_> = (1..=5)
            .map(|n| group.start_allreduce(vec![n; 10_000 * n as usize], Op::Sum))
            .collect();
        check_sum(&mut group, 3);
        for (n, handle) in (1..).zip(handles) {
            assert!(handle.is_done());
            assert_eq!(handle.wait().unwrap(), vec![2 * n; 10_000 * n as usize]);
        }
    });
}

#[test]
fn f32_travels_as_bf16_only_when_asked() {
    on_loopback(2, |mut group| {
        let (mut exact, mut rounded) = ([257f32], [257f32]);
        group.allreduce(&mut exact, Op::Sum).unwrap();
        group.set_wire_format(WireFormat::Bf16);
        group.allreduce(&mut rounded, Op::Sum).unwrap();
        assert_eq!((exact, rounded), ([514.0], [512.0]));
    });
}

#[test]
fn a_wrong_argument_is_refused_and_the_job_goes_on() {
    on_loopback(2, |mut group| {
        let errors = [
            group.allreduce(&mut [1f32], Op::Xor),
            group.broadcast(&mut [1u8], 2),
            group.broadcast(&mut [1u8], 1 << 16),
            group.allgather(&[1u8], &mut [0; 3]),
            group.all_to_all(&[1u8; 3], &mut [0; 3]),
        ];
        for error in errors {
            assert!(matches!(error, Err(Error::Invalid(_))), "{error:?}");
        }
        check_sum(&mut group, 10);
    });
}

#[test]
fn cancelling_ends_the_job_for_all() {
    let errors = on_loopback(2, |mut group| {
        if group.rank() == 0 {
            group.canceller().cancel();
        }
        group.barrier().unwrap_err()
    });
    assert_eq!(errors[0], Error::Interrupted);
    assert_eq!(errors[1].to_string(), "rank 0 failed: interrupted");
}

#[test]
fn a_call_that_one_rank_was_refused_is_a_mismatch_for_all() {
    type Refusal = fn(&mut Group) -> Result<(), Error>;
    let refusals: [Refusal; 4] = [
        |group| group.allreduce(&mut [1f32], Op::Xor),
        |group| group.broadcast(&mut [1u8], 1 << 16),
        |group| group.start_allreduce(vec![1f32], Op::Xor).wait().map(drop),
        |group| {
            group
                .start(|_| Err(Error::Invalid("no data".into())))
                .wait()
        },
    ];
    for refuse in refusals {
        let errors = on_loopback(3, |mut group| {
            assert!(matches!(refuse(&mut group), Err(Error::Invalid(_))));
            check_sum(&mut group, 10);
            if group.rank() == 1 {
                refuse(&mut group).unwrap_err();
            }
            group.allreduce(&mut [1], Op::Sum)
        });
        for error in errors {
            assert!(matches!(error, Err(Error::Mismatch(_))), "{error:?}");
        }
    }
}

#[test]
fn started_work_that_fails_by_itself_ends_the_job() {
    let errors = on_loopback(2, |mut group| {
        if group.rank() == 0 {
            drop(group.start(|_| Err::<(), _>(Error::Io("no file".into()))));
        }
        group.barrier().unwrap_err().to_string()
    });
    assert_eq!(errors, ["no file", "rank 0 failed: no file"]);
}
