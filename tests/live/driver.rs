//! The polled driver, and embedded shards.

use std::sync::{Barrier, Mutex};

use aggswitch::collective::{Call, Collective};
use aggswitch::{DataType, Driver, Error, Group, Op, Server, shards};

use crate::harness::{check_sum, config, ranks};

fn sum(count: usize) -> Call {
    Call::new(Collective::Allreduce, DataType::I32, count as u64)
}

#[test]
fn one_thread_drives_every_rank_of_a_job_through_many_calls_in_order() {
    let server = Server::on_loopback().unwrap();
    let mut drivers = ranks(3, |rank| {
        Driver::join(&config(server.address(), rank, 3)).unwrap()
    });
    let counts = Vec::from_iter((0..200).map(|index| index * index % 9001));
    for (rank, driver) in (1..).zip(&mut drivers) {
        assert_eq!(driver.deadline(), None);
        for &count in &counts {
            // Every rank is refused the calls whose count is a multiple of 7.
            let wrong = usize::from(count % 7 == 0);
            driver.submit(sum(count + wrong), vec![rank * count as i32; count]);
        }
    }
    let mut expected = [counts.iter(), counts.iter(), counts.iter()];
    while !drivers.iter().all(Driver::is_idle) {
        for (driver, expected) in drivers.iter_mut().zip(&mut expected) {
            let Some((values, outcome)) = driver.poll() else {
                continue;
            };
            match *expected.next().unwrap() {
                count if count % 7 == 0 => assert!(matches!(outcome, Err(Error::Invalid(_)))),
                count => assert_eq!((outcome, values), (Ok(()), vec![6 * count as i32; count])),
            }
        }
    }
    assert!(expected.iter().all(|rest| rest.len() == 0));
}

#[test]
fn later_calls_are_sent_before_the_first_is_answered_and_all_come_back_after_a_failure() {
    let server = Server::on_loopback().unwrap();
    let mut drivers = ranks(2, |rank| {
        Driver::join(&config(server.address(), rank, 2)).unwrap()
    });
    let driver = &mut drivers[0];
    (0..5).for_each(|value| driver.submit(sum(1), vec![value]));
    assert!(driver.poll().is_none());
    assert_eq!(driver.stats().requests, 5);
    assert!(driver.deadline().is_some() && driver.descriptors().is_some());

    driver.canceller().cancel();
    let mut ended = Vec::new();
    while !driver.is_idle() {
        driver.wait();
        ended.extend(driver.poll());
    }
    assert_eq!(
        ended,
        Vec::from_iter((0..5).map(|value| (vec![value], Err(Error::Interrupted))))
    );
}

#[test]
fn started_work_runs_alone_between_collectives_that_share_the_link() {
    let server = Server::on_loopback().unwrap();
    ranks(2, |rank| {
        let mut group = Group::join(&config(server.address(), rank, 2)).unwrap();
        let before =
            Vec::from_iter((0..9).map(|n| group.start_allreduce(vec![n; 50_000], Op::Sum)));
        let work = group.start(move |group| {
            assert!(before.iter().all(|handle| handle.is_done()));
            let inner = group.start_allreduce(vec![100], Op::Sum);
            // The group that it is lent may go to another thread.
            std::thread::scope(|scope| scope.spawn(|| check_sum(group, 10)).join().unwrap());
            inner.wait()
        });
        let gather = Call::new(Collective::Allgather, DataType::U8, 1);
        let after = group.submit(gather, (vec![rank as u8], vec![9; 2]));
        assert_eq!(
            (after.wait().unwrap().1, work.wait().unwrap()),
            (vec![0, 1], vec![200])
        );
    });
}

#[test]
fn groups_of_one_process_share_a_shard_which_stops_after_the_last() {
    let (words, all_here) = (Mutex::new(vec![Vec::new(); 3]), Barrier::new(3));
    ranks(3, |rank| {
        let exchange = |own: &[u8]| {
            words.lock().unwrap()[rank] = own.into();
            all_here.wait();
            let all = words.lock().unwrap().clone();
            all_here.wait();
            Ok::<_, Error>(all)
        };
        let configs =
            [(); 2].map(|()| shards::meet(rank, 3, "localhost", exchange).unwrap().config);
        assert_eq!(configs[0].switches, configs[1].switches);
        assert_ne!(configs[0].job, configs[1].job);
        let groups = configs.map(|config| Group::join(&config).unwrap());
        for mut group in groups {
            check_sum(&mut group, 100_000);
        }
    });
    let stops = (0..6000).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        !shards::is_running()
    });
    assert!(stops);
}
