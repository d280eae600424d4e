//! Many jobs, many workers, floods and churn.

use std::io::Write;
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use aggswitch::internals::client::link::{Link, SocketLink};
use aggswitch::internals::io::control::proto::switch_event::Event as Reply;
use aggswitch::internals::io::netlink::Interface;
use aggswitch::internals::protocol::collective::{Call, Chunk, Collective};
use aggswitch::internals::protocol::wire::native::{FIRST_QPN, Header, Key, Kind, Outgoing};
use aggswitch::internals::protocol::wire::roce::Fabric;
use aggswitch::internals::protocol::wire::{Envelope, Host, Mac, roce};
use aggswitch::lab::RackOptions;
use aggswitch::{DataType, Group, Op, Server, Transport};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::harness::{Bridged, check_sum, ranks};
use crate::processes::*;
use crate::raw::{self, joining};

/// Runs `work` while each of `floods` is called as fast as it returns.
fn under<T>(floods: Vec<Box<dyn FnMut() + Send + '_>>, work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stopped = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(stopped);
        for mut flood in floods {
            scope.spawn(move || {
                while !stopped.load(Relaxed) {
                    flood();
                }
            });
        }
        work()
    })
}

/// Whether this process may hold `count` descriptors. If not, the test has skipped.
fn may_open(count: u64) -> bool {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
    let enough = files.current.is_none_or(|most| most >= count);
    if !enough {
        crate::common::skip(format!("it needs {count} descriptors (ulimit -n)"));
    }
    enough
}

/// Checks a sum that no other job has.
fn check_own_sum(group: &mut Group, job: usize, count: usize) {
    let mut values = vec![job << 32 | group.rank(); count];
    let values: &mut [u64] = bytemuck::cast_slice_mut(&mut values);
    group.allreduce(values, Op::Sum).unwrap();
    let sum: usize = (0..group.workers()).map(|rank| job << 32 | rank).sum();
    assert!(values.iter().all(|&value| value == sum as u64));
}

#[test]
fn sixteen_jobs_are_exact_under_a_flood_of_malformed_frames_and_wrong_keys() {
    let _turn = crowd_the_machine();
    if !crate::common::privileged() {
        return;
    }
    let Bridged { server, rack } = &Bridged::new(3, RackOptions::default());
    let (address, hosts) = (server.address(), rack.hosts());
    let switch = server.data_plane().frames.as_ref().unwrap().host;
    let udp = server.data_plane().udp[0];

    // The floods come from a host that has workers, and so share their sockets at the switch.
    hosts[0].namespace().enter().unwrap();
    let wrong_keys = |mut link: SocketLink| {
        let mut random = fastrand::Rng::with_seed(1);
        Box::new(move || {
            let header = Header::new(Kind::Request, Key(random.u64(..)), 0, 0);
            link.send(&[Outgoing::new(header, &[0; 1024]); 16]).unwrap();
        })
    };
    let ip = hosts[0].ip();
    let source = Host {
        mac: Mac::for_ip(ip),
        ip,
    };
    let mut cable =
        aggswitch::internals::io::cable::plug(&Interface::by_name("eth0").unwrap()).unwrap();
    let (socket, mut random) = (
        UdpSocket::bind((ip, 0)).unwrap(),
        fastrand::Rng::with_seed(2),
    );
    let malformed = move || {
        let (mut payload, mut frame) = (vec![0; random.usize(..200)], Vec::new());
        random.fill(&mut payload);
        let _ = socket.send_to(&payload, udp);
        let port = random.choice([roce::PORT, 0xbee0]).unwrap();
        Envelope::new(source, 1, switch, port).enclose(0, &payload, &mut frame);
        match random.u8(..3) {
            0 => frame[random.usize(14..30)] ^= 1 << random.u8(..8),
            1 => frame.truncate(random.usize(40..=frame.len())),
            _ => {}
        }
        let length = (frame.len() as u32).to_be_bytes();
        cable.write_all(&[&length[..], &frame].concat()).unwrap();
    };
    let floods: Vec<Box<dyn FnMut() + Send>> = vec![
        wrong_keys(SocketLink::udp(udp, None, 0).unwrap()),
        wrong_keys(SocketLink::roce(switch, FIRST_QPN, Fabric::default(), None).unwrap()),
        Box::new(malformed),
    ];

    let all_joined = std::sync::Barrier::new(16 * 3);
    under(floods, || {
        let mut groups = ranks(16 * 3, |index| {
            let (job, rank) = (index / 3, index % 3);
            hosts[rank].namespace().enter().unwrap();
            let mut config = named(address, &format!("job {job}"), rank, 3);
            config.transport = [Transport::Udp, Transport::Roce][job % 2];
            (job, std::sync::Mutex::new(Group::join(&config).unwrap()))
        });
        ranks(groups.len(), |index| {
            let (job, group) = &groups[index];
            all_joined.wait();
            (0..3).for_each(|_| check_own_sum(&mut group.lock().unwrap(), *job, 40_000));
        });
        groups.clear();
    });
    rack.namespace().enter().unwrap();
    for reason in [
        "unknown_key",
        "bad_crc",
        "truncated",
        "bad_ip_header",
        "bad_opcode",
    ] {
        assert!(dropped(address, reason) > 0, "{reason}");
    }
}

#[test]
fn a_flooding_job_does_not_starve_another() {
    let _turn = crowd_the_machine();
    let server = Server::on_loopback().unwrap();
    let flooder = raw::Rank::registered(server.address(), joining("flood", 0, 1));
    let socket = flooder.socket();
    flooder.get_ready(&socket);
    assert!(matches!(flooder.stream.reply(), Some(Reply::Start(_))));
    // It heeds no window and reads no answer.
    let call = Call::new(Collective::Allreduce, DataType::U8, 960);
    let chunk = Chunk {
        call,
        offset: 0,
        span: 960,
    };
    let (key, mut sequence) = (flooder.key, 0);
    let flood = move || {
        let header = Header::new(Kind::Request, key, 0, sequence);
        raw::send(&socket, header.describing(chunk.descriptor()), &[0; 960]);
        sequence += 1;
    };
    under(vec![Box::new(flood)], || {
        let mut quiet = join(server.address(), "quiet", 2);
        for resent in each(&mut quiet, |group| {
            (0..20).for_each(|_| check_sum(group, 100_000));
            group.stats().unwrap().resent
        }) {
            assert_eq!(resent, 0, "the flood cost it packets");
        }
    });
    assert!(status(server.address()).jobs[0].pipeline.completed > 0);
}

#[test]
fn a_switch_holds_256_jobs_and_refuses_one_more() {
    let _turn = crowd_the_machine();
    if !may_open(16_000) {
        return;
    }
    let switch = Switch::start(&[]);
    let name = |job| format!("job {job}");
    let mut jobs: Vec<_> = (0..256)
        .map(|job| join(switch.address, &name(job), 2))
        .collect();
    let reason = refusal(&named(switch.address, "one more", 0, 1));
    assert!(reason.contains("limit of 256 jobs"), "{reason}");
    assert_eq!(status(switch.address).jobs.len(), 256);
    std::thread::scope(|scope| {
        for (job, groups) in jobs.iter_mut().enumerate() {
            scope.spawn(move || each(groups, |group| check_own_sum(group, job, 3000)));
        }
    });
    jobs.pop();
    a_job_succeeds(switch.address, "one more");
}

#[test]
fn a_job_of_1024_workers_is_exact() {
    let _turn = crowd_the_machine();
    if !may_open(16_000) {
        return;
    }
    let switch = Switch::start(&[]);
    let mut groups = join(switch.address, "large", 1024);
    each(&mut groups, |group| check_own_sum(group, 1, 5000));
    assert_eq!(status(switch.address).jobs[0].pipeline.workers.len(), 1024);
}

/// Fills the slots of eight jobs, ends them in several ways, and gives the switch's most memory.
fn churn(switch: &Switch) -> u64 {
    let address = switch.address;
    let mut jobs: Vec<_> = (0..8)
        .map(|job| join(address, &format!("job {job}"), 4))
        .collect();
    for job in &mut jobs {
        each(job, |group| {
            let (input, mut output) = (vec![1_u8; 1 << 20], vec![0; 1 << 20]);
            group.all_to_all(&input, &mut output).unwrap();
            assert!(input == output);
        });
    }
    let peak = switch.process.memory();
    // What is made later and lasts longer must not pin what lies below it in the heap.
    let _unformed = raw::Rank::registered(address, joining("unformed", 0, 1000));
    let mut killed = switch.busy_job("killed", 2);
    jobs[0][0].canceller().cancel();
    drop((jobs, killed.pop()));
    assert!(!killed[0].end().success());
    peak
}

/// `AGGSWITCH_CHURN=10m` makes it last that long.
#[test]
fn churn_leaves_memory_and_descriptors_where_they_began() {
    let lasts = std::env::var("AGGSWITCH_CHURN").unwrap_or("3s".into());
    let lasts: Duration = aggswitch::internals::io::units::parse_duration(&lasts).unwrap();
    let (switch, began) = (Switch::start(&[]), Instant::now());
    let measure = || (switch.process.descriptors(), switch.process.memory());
    let (descriptors, memory) = measure();
    let (mut peak, mut rounds) = (0, 0);
    while began.elapsed() < lasts {
        peak = peak.max(churn(&switch));
        eventually(|| status(switch.address).jobs.is_empty().then_some(()));
        rounds += 1;
    }
    // The receive buffers, of up to 4 MiB, are touched only when they are first needed.
    let allowed = memory + (6 << 10);
    assert!(peak > 2 * allowed, "the jobs took only {peak} KiB");
    let is_back = |&(now, held): &(usize, u64)| now == descriptors && held <= allowed;
    let (_, held) = eventually(|| Some(measure()).filter(is_back));
    println!("{rounds} rounds: {descriptors} descriptors; {memory}, {peak}, then {held} KiB");
}
