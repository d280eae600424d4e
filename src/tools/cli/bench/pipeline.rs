//! `aggswitch bench pipeline`: the pipeline alone on one core, beside its limit.
//!
//! Real workers frame an f32 allreduce as RoCE super-frames, outside the timed part. Each one is
//! then timed through the switch, and through the limit: for every packet an ICRC check, an add, a
//! copy out and an ICRC, with the same kernels and no protocol. Both copy their output to memory,
//! as a socket would.

use std::hint::black_box;
use std::io::Write;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::ensure;

use crate::io::units::{parse_duration, parse_size};
use crate::protocol::collective::{Call, Collective};
use crate::protocol::rdma_sender::QueuePair;
use crate::protocol::reduce::{self, DataType, Op};
use crate::protocol::switch::native::Path;
use crate::protocol::switch::{Settings, Switch, WorkerId};
use crate::protocol::wire::icrc::Combiner;
use crate::protocol::wire::native::{FIRST_QPN, Geometry, Key, OVERHEAD};
use crate::protocol::wire::roce::{self, Psn, Qpn};
use crate::protocol::wire::{Frame, Host, Mac, Packet, Transmit};
use crate::protocol::worker::{Buffers, Identity, RoceFraming, Tensor, Worker, batch_size};

/// Time the pipeline alone on one core, beside its limit
#[derive(clap::Args)]
pub struct Args {
    /// The RoCE payload sizes
    #[arg(long, default_value = "1024,4096", value_delimiter = ',', value_parser = parse_size)]
    payloads: Vec<usize>,
    /// The workers in each job
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=1024))]
    workers: u16,
    /// How many jobs take turns
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: u16,
    /// How long to run each size
    #[arg(long, default_value = "1s", value_parser = parse_duration)]
    time: Duration,
    /// Print one line of JSON for each size
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    ensure!(
        u32::from(args.workers) * u32::from(args.jobs) <= 8192,
        "at most 8,192 workers in all"
    );
    let mut out = std::io::stdout();
    if !args.json {
        writeln!(out, "payload  workers  jobs  Gbit/s   limit  of limit")?;
    }
    for &payload in &args.payloads {
        ensure!(
            roce::PATH_MTUS[..4].contains(&payload),
            "a payload is 512, 1024, 2048 or 4096 bytes"
        );
        let (workers, jobs) = (args.workers, args.jobs);
        let [gbps, limit] = measure(payload, &args)?;
        let fraction = gbps / limit;
        if args.json {
            let row = serde_json::json!({
                "payload": payload, "workers": workers, "jobs": jobs,
                "gbps": gbps, "limit_gbps": limit, "fraction_of_limit": fraction, "verified": true,
            });
            writeln!(out, "{row}")?;
        } else {
            let percent = 100.0 * fraction;
            writeln!(
                out,
                "{payload:7}  {workers:7}  {jobs:4}  {gbps:6.1}  {limit:6.1}  {percent:7.0}%"
            )?;
        }
    }
    Ok(0)
}

/// A worker, and its tensor of one super-frame.
struct Rank {
    worker: Worker,
    framing: RoceFraming,
    values: Vec<f32>,
    /// What the switch sent it.
    received: Vec<u8>,
}

fn host(number: u32) -> Host {
    let ip = Ipv4Addr::from_bits(0xc612_0000 + number);
    Host {
        mac: Mac::for_ip(ip),
        ip,
    }
}

fn add_job(switch: &mut Switch, id: u64, workers: u16, geometry: Geometry) -> Vec<Rank> {
    let (settings, key) = (*switch.settings(), Key(fastrand::u64(..)));
    let job = switch.add_native_job(id, key, workers.into(), 0);
    job.start(geometry).expect("a valid geometry");
    let rank = |rank: u16| {
        let host = host(rank.into());
        let own = QueuePair {
            qpn: Qpn::wrapping(17),
            psn: Psn::default(),
            source_port: None,
        };
        let framing = RoceFraming::new(host, own, settings.host, FIRST_QPN, settings.fabric);
        job.register(rank, Some(framing.target()));
        job.bind(rank, Path::Roce { host, vlan: None });
        job.set_batches(rank, true);
        let identity = Identity {
            pass: None,
            key,
            rank,
            workers: workers.into(),
        };
        Rank {
            worker: Worker::new(identity, geometry, None),
            framing,
            values: vec![0.0; batch_size(geometry.message_size) * geometry.body_size() / 4],
            received: Vec::new(),
        }
    };
    (0..workers).map(rank).collect()
}

/// Makes `frame` the super-frame that `transmit` stands for, and gives its segment size.
fn write_out(transmit: Transmit<'_, '_>, frame: &mut Vec<u8>) -> usize {
    let Transmit::Frames(envelope, batch) = transmit else {
        unreachable!("all workers speak RoCE");
    };
    frame.clear();
    frame.extend_from_slice(&envelope.segment(0, batch.len()).to_bytes());
    batch.copy_to(frame);
    batch.segment_size()
}

/// The median rates of payload through the pipeline and through its limit, in Gbit/s.
fn measure(payload: usize, args: &Args) -> anyhow::Result<[f64; 2]> {
    let (workers, packets) = (usize::from(args.workers), batch_size(payload));
    let mut switch = Switch::new(Settings::new(host(0xfffe)));
    let geometry = Geometry::new(payload, 2 * packets);
    let jobs = (0..args.jobs).map(|id| add_job(&mut switch, id.into(), args.workers, geometry));
    let mut jobs: Vec<_> = jobs.collect();
    // A body holds whole elements of any type, so a full message is a little short of the path MTU.
    let payload = geometry.body_size() + OVERHEAD;
    let mut limit = Limit::new(payload, packets);
    let (mut frame, mut sink, mut samples) = (Vec::new(), Vec::new(), [Vec::new(), Vec::new()]);
    let (began, now) = (Instant::now(), Duration::ZERO);

    for round in 0.. {
        if round >= 4 * jobs.len() && began.elapsed() > args.time {
            break;
        }
        let ranks = &mut jobs[round % usize::from(args.jobs)];
        let call = Call::new(
            Collective::Allreduce,
            DataType::F32,
            ranks[0].values.len() as u64,
        );
        let (mut ours, mut theirs) = (Duration::ZERO, Duration::ZERO);
        for index in 0..workers {
            let Rank {
                worker,
                framing,
                values,
                ..
            } = &mut ranks[index];
            values.fill((index + round % 7) as f32);
            worker.begin(now, 0, &call, 0..call.extent(workers));
            let mut segment_size = None;
            worker.transmit(now, &mut tensor(call, index, workers, values), |messages| {
                framing.wrap(messages, |frames| {
                    segment_size = Some(write_out(frames, &mut frame))
                });
            });
            let packet = Packet {
                segment_size,
                ..Packet::frame(&frame)
            };

            // Each goes first in turn, since the other then finds the frame a little warmer.
            for is_limit in [round % 2 == 0, round % 2 == 1] {
                let start = Instant::now();
                if is_limit {
                    limit.receive(packet, index, workers, &mut sink);
                    theirs += start.elapsed();
                    continue;
                }
                let mut keeping = Duration::ZERO;
                let mut out = |to: Option<WorkerId>, transmit: Transmit<'_, '_>| {
                    write_out(transmit, &mut sink);
                    let start = Instant::now();
                    ranks[usize::from(to.expect("an answer").rank)]
                        .received
                        .clone_from(&sink);
                    keeping += start.elapsed();
                };
                switch.receive(now, packet, &mut out);
                switch.flush(now, &mut out);
                ours += start.elapsed() - keeping;
            }
        }

        let sum = (workers * (workers - 1) / 2 + workers * (round % 7)) as f32;
        for (index, rank) in ranks.iter_mut().enumerate() {
            let segment_size = Some(payload + roce::OVERHEAD);
            let mut tensor = tensor(call, index, workers, &mut rank.values);
            rank.framing.unwrap(
                Packet {
                    segment_size,
                    ..Packet::frame(&rank.received)
                },
                |message| {
                    let _ = rank.worker.receive(now, message, &mut tensor);
                },
            );
            ensure!(
                rank.worker.is_done() && rank.values.iter().all(|&value| value == sum),
                "a sum is wrong"
            );
        }
        samples[0].push(ours);
        samples[1].push(theirs);
    }
    Ok(samples.map(|mut times| {
        times.sort();
        8e-9 * (workers * packets * payload) as f64 / times[times.len() / 2].as_secs_f64()
    }))
}

fn tensor(call: Call, rank: usize, workers: usize, values: &mut [f32]) -> Tensor<'_> {
    let buffers = Buffers::InPlace(bytemuck::cast_slice_mut(values));
    Tensor::new(call, rank as u16, workers, buffers).expect("as long as the call")
}

/// The least that any such switch must do.
struct Limit {
    payload: usize,
    /// The running sums of a super-frame's packets, and the next.
    sums: [Vec<u8>; 2],
    crcs: Vec<u32>,
    combiner: Combiner,
}

impl Limit {
    fn new(payload: usize, packets: usize) -> Self {
        Self {
            payload,
            sums: [vec![0; packets * payload], vec![0; packets * payload]],
            crcs: vec![0; packets],
            combiner: Combiner::default(),
        }
    }

    fn receive(&mut self, packet: Packet<'_>, rank: usize, workers: usize, sink: &mut Vec<u8>) {
        const TRANSPORT: usize = roce::OVERHEAD - 4;
        let Ok(Frame::Udp(envelope, segments)) = Frame::parse(packet.bytes) else {
            unreachable!("our own frame");
        };
        let (size, [sums, next]) = (self.payload, &mut self.sums);
        let slots = sums.chunks_exact(size).zip(next.chunks_exact_mut(size));
        for (segment, (sum, next)) in packet.segments(segments).zip(slots) {
            let (transport, values) = (&segment[..TRANSPORT], &segment[TRANSPORT..][..size]);
            let crc = crc32fast::hash(values);
            black_box(self.combiner.icrc(&envelope, transport, (crc, size), &[]));
            match rank {
                0 => next.copy_from_slice(values),
                _ => reduce::reduce(DataType::F32, Op::Sum, [sum, values].into_iter(), next),
            }
        }
        self.sums.swap(0, 1);
        if rank + 1 < workers {
            return;
        }

        let sums = self.sums[0].chunks_exact(size);
        for (crc, sum) in self.crcs.iter_mut().zip(sums.clone()) {
            *crc = crc32fast::hash(sum);
        }
        for _ in 0..workers {
            sink.clear();
            for (&crc, sum) in self.crcs.iter().zip(sums.clone()) {
                let transport = &segments[..TRANSPORT];
                let icrc = self.combiner.icrc(&envelope, transport, (crc, size), &[]);
                for part in [transport, sum, &icrc.to_le_bytes()] {
                    sink.extend_from_slice(part);
                }
            }
            black_box(&sink);
        }
    }
}
