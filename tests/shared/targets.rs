//! What is fuzzed: each function takes any bytes, and must not panic. `mutation.rs` calls them in
//! every test run, and `fuzz/` under libFuzzer.

use std::net::SocketAddrV4;
use std::time::Duration;

use aggswitch::internals::client::stream::hold;
use aggswitch::internals::io::control::Dial;
use aggswitch::internals::io::control::proto::{Leave, WorkerEvent, worker_event::Event};
use aggswitch::internals::protocol::collective::{Call, Collective};
use aggswitch::internals::protocol::switch::native::Path;
use aggswitch::internals::protocol::switch::{Counters, Settings, Switch, WorkerId};
use aggswitch::internals::protocol::wire::native::{Geometry, Key, Outgoing};
use aggswitch::internals::protocol::wire::{Hashed, Host, Mac, Packet, Transmit, icrc, roce};
use aggswitch::internals::protocol::worker::{Buffers, Handshake, Identity, Tensor, Worker};
use aggswitch::internals::server::config::Config;
use aggswitch::internals::tools::capture::{Reader, as_packet};
use aggswitch::server::FaultRule;
use aggswitch::{DataType, WireFormat};
use prost::Message;

macro_rules! cases {
    ($($name:literal),*) => {
        [$((
            include_str!(concat!("../../pcaps/", $name, "/switch.toml")),
            include_bytes!(concat!("../../pcaps/", $name, "/in.pcap")),
        )),*]
    };
}

/// Golden configs, each with its capture.
pub const CASES: [(&str, &[u8]); 6] = cases![
    "arp-ping",
    "native-faults",
    "native-roce",
    "native-udp",
    "roce-faults",
    "udp-faults"
];

/// Makes the last four bytes the CRC of the others.
fn reseal(message: &mut [u8]) {
    if let Some((covered, crc)) = message.split_last_chunk_mut() {
        *crc = crc32fast::hash(covered).to_le_bytes();
    }
}

/// Makes the checksums of a frame right, and its lengths, so that it gets past them.
fn repair(frame: &mut [u8]) -> Option<()> {
    let start = if frame.get(12..14)? == [0x81, 0] {
        18
    } else {
        14
    };
    let ip = frame
        .get_mut(start..)
        .filter(|ip| ip.len() >= 28 && ip[0] == 0x45)?;
    let len = ip.len();
    ip[2..4].copy_from_slice(&(len as u16).to_be_bytes());
    ip[10..12].fill(0);
    let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&ip[..20]);
    ip[10..12].copy_from_slice(&sum.ones_complement().to_ne_bytes());
    (ip[9] == 17).then_some(())?;
    ip[24..26].copy_from_slice(&(len as u16 - 20).to_be_bytes());
    if ip[22..24] != roce::PORT.to_be_bytes() {
        reseal(&mut ip[28..]);
        return None;
    }
    let padding = usize::from(ip.get(29)? >> 4 & 3);
    ip.get_mut(60..len - 4 - padding).map(reseal);
    let icrc = icrc::compute(&ip[..len - 4])?;
    ip[len - 4..].copy_from_slice(&icrc.to_le_bytes());
    Some(())
}

/// A byte that picks one of [`CASES`], then frames, each behind its length in two bytes. A frame
/// is repaired unless that length has its top bit set.
pub fn frames(data: &[u8]) -> Counters {
    let (&case, mut rest) = data.split_first().unwrap_or((&0, &[]));
    let config: Config = CASES[usize::from(case) % CASES.len()].0.parse().unwrap();
    let (mut switch, mut now) = (Switch::new(config.settings), Duration::ZERO);
    config.add_jobs(&mut switch).unwrap();
    let mut out = |_: Option<WorkerId>, transmit: Transmit<'_, '_>| {
        transmit.cut(|sent| {
            assert_ne!(
                aggswitch::internals::tools::inspect::decode(sent.bytes).icrc,
                Some(false)
            )
        });
    };
    while let Some((&[low, high], after)) = rest.split_first_chunk() {
        let len = usize::from(u16::from_le_bytes([low, high & 0x7f])).min(after.len());
        let mut frame = after[..len].to_vec();
        if high < 0x80 {
            repair(&mut frame);
        }
        (rest, now) = (&after[len..], now + Duration::from_millis(10));
        aggswitch::internals::tools::inspect::decode(&frame).to_string();
        switch.receive(now, as_packet(&frame), &mut out);
        switch.flush(now, &mut out);
    }
    switch.jobs(now);
    switch.counters().clone()
}

/// A capture file. Gives how many frames were read.
pub fn capture(data: &[u8]) -> usize {
    let (Ok(mut reader), mut count) = (Reader::new(data), 0) else {
        return 0;
    };
    while let Ok(Some(frame)) = reader.next_frame() {
        as_packet(frame.data)
            .cut(|packet| _ = aggswitch::internals::tools::inspect::decode(packet.bytes));
        count += 1;
    }
    count
}

/// A config file, or a fault rule. Says whether it is a valid config.
pub fn config(data: &[u8]) -> bool {
    let text = String::from_utf8_lossy(data);
    if let Ok(rule) = text.parse::<FaultRule>() {
        rule.to_string().parse::<FaultRule>().unwrap();
    }
    let install = |config: Config| config.add_jobs(&mut Switch::new(config.settings)).unwrap();
    text.parse().map(install).is_ok()
}

/// A control stream to `switch`: events, each behind its length. Gives how many replies came.
pub fn join(switch: SocketAddrV4, mut data: &[u8]) -> usize {
    let (events, outgoing) = tokio::sync::mpsc::unbounded_channel();
    let decoded = std::iter::from_fn(|| WorkerEvent::decode_length_delimited(&mut data).ok());
    for event in decoded.filter_map(|event| event.event) {
        events.send(event).unwrap();
    }
    events.send(Event::Leave(Leave::default())).unwrap();
    let (mut runtime, mut replies) = (tokio::runtime::Builder::new_current_thread(), 0);
    runtime.enable_all().build().unwrap().block_on(async {
        let channel = Dial::new(switch).unwrap().connect().await.unwrap();
        hold((channel, switch), None, outgoing, |_| replies += 1).await;
    });
    replies
}

/// Takes a message, and gives what arrives in its place, with a valid CRC. The next four bytes of
/// `script` say what happens to it.
fn meddle(script: &mut &[u8], mut message: Vec<u8>) -> Vec<Vec<u8>> {
    let Some(&[action, low, high, value]) = script.split_off(..4) else {
        return vec![message];
    };
    let (at, len) = (usize::from(u16::from_le_bytes([low, high])), message.len());
    let original = message.clone();
    match action % 16 {
        0 => return Vec::new(),
        1 => message[8 + at % 24] = value,
        2 => message[8 + at % 24] ^= 1 << (value % 8),
        3 => message[at % len] = value,
        4 => message[at % len..].fill(value),
        5 => message.resize(at % 600, value),
        // Another kind, at the length of a probe, a report or a mismatch.
        6 => {
            message.resize([170, 298, 72][at % 3], high);
            message[16] = value;
        }
        _ => return vec![message],
    }
    reseal(&mut message);
    vec![message, original]
}

/// A native job of three real workers, whose messages are meddled with on the way to the switch and
/// back. Four bytes choose the collective, and the rest is the script. Says whether all finished.
pub fn job(data: &[u8]) -> bool {
    let Some((&[collective, dtype, count, wire], mut script)) = data.split_first_chunk() else {
        return false;
    };
    let collective = Collective::ALL[usize::from(collective) % Collective::ALL.len()];
    let dtype = DataType::ALL[usize::from(dtype) % DataType::ALL.len()];
    let mut call = Call::new(collective, dtype, 2 * u64::from(count));
    if wire & 1 == 1 && call.dtype == DataType::F32 && collective.reduces() {
        call.wire = WireFormat::Bf16;
    }
    let (key, geometry) = (Key(7), Geometry::new(512, 2));
    let peer = |rank| SocketAddrV4::new([10, 0, 0, 1].into(), 1 + rank);
    let host = Host {
        mac: Mac([2; 6]),
        ip: [10, 0, 0, 2].into(),
    };
    let mut switch = Switch::new(Settings::new(host));
    let job = switch.add_native_job(1, key, 3, 0);
    job.start(geometry).unwrap();

    let (block, (blocks_in, blocks_out)) =
        (call.count as usize * dtype.size(), collective.blocks(3));
    let (input, mut outputs) = (
        vec![1; blocks_in * block],
        vec![vec![0; blocks_out * block]; 3],
    );
    let mut ranks = Vec::new();
    for (rank, output) in (0..).zip(&mut outputs) {
        let Ok(tensor) = Tensor::new(call, rank, 3, Buffers::Apart(&input, output)) else {
            return false;
        };
        job.register(rank, None);
        job.bind(rank, Path::Socket(peer(rank).into()));
        let identity = Identity {
            pass: None,
            key,
            rank,
            workers: 3,
        };
        let mut worker = Worker::new(identity, geometry, None);
        worker.begin(Duration::ZERO, 0, &call, 0..call.extent(3));
        ranks.push((worker, tensor, Handshake::new(identity, vec![512])));
    }

    for turn in 0..180 {
        let (now, rank) = (Duration::from_millis(20) * turn, turn as u16 % 3);
        let (worker, tensor, _) = &mut ranks[usize::from(rank)];
        let (mut up, mut down) = (Vec::new(), Vec::new());
        worker.transmit(now, tensor, |messages: &[Outgoing<'_>]| {
            up.extend(messages.iter().map(|message| message.parts().concat()));
        });
        let mut out = |to: Option<WorkerId>, transmit: Transmit<'_, '_>| {
            transmit.cut(|packet| down.push((to.unwrap().rank, packet.bytes.to_vec())));
        };
        for message in up.into_iter().flat_map(|sent| meddle(&mut script, sent)) {
            switch.receive(now, Packet::datagram(peer(rank), &message), &mut out);
        }
        switch.flush(now, &mut out);
        for (rank, sent) in down {
            let (worker, tensor, handshake) = &mut ranks[usize::from(rank)];
            for message in meddle(&mut script, sent) {
                handshake.receive(Hashed::new(&message));
                if let Err(disagreement) = worker.receive(now, Hashed::new(&message), tensor) {
                    disagreement.to_string();
                    return false;
                }
            }
            worker.stall().to_string();
        }
    }
    switch.jobs(Duration::ZERO);
    ranks.iter().all(|(worker, ..)| worker.is_done())
}
