//! Config and capture in, capture and counters out, through the shipped commands.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use aggswitch::internals::tools::capture::Reader;
use serde_json::{Value, json};

fn file(case: &str, name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "pcaps", case, name]
        .iter()
        .collect()
}

fn replay(config: &Path, input: &Path, output: &Path) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aggswitch"));
    command.args(["replay", "--json", "--config"]).arg(config);
    command.arg(input).arg("--output").arg(output);
    command.output().unwrap()
}

fn frames(path: &Path) -> Vec<Vec<u8>> {
    let (mut reader, mut frames) = (Reader::open(path).unwrap(), Vec::new());
    while let Some(frame) = reader.next_frame().unwrap() {
        frames.push(frame.data.to_vec());
    }
    frames
}

/// Frames by receiver and by queue pair or stock UDP slot. Only within those does order matter.
fn flows(path: &Path) -> BTreeMap<Vec<u8>, Vec<Vec<u8>>> {
    let mut flows = BTreeMap::<_, Vec<_>>::new();
    for frame in frames(path) {
        let packet = &frame[if frame[12] == 0x81 { 16 } else { 12 }..];
        let lane = match packet.get(22..38) {
            Some([_, _, 0x12, 0xb7, udp @ ..]) => udp[9..12].to_vec(),
            Some([0xbe, _, .., high, low]) => vec![high & 0x3f, *low],
            _ => Vec::new(),
        };
        flows
            .entry([&frame[..6], &lane].concat())
            .or_default()
            .push(frame);
    }
    flows
}

/// Asserts that `config` and `input` give the case's frames, and gives the counters that are not 0.
fn assert_replays(case: &str, config: &Path, input: &Path) -> Value {
    let output = tempfile::NamedTempFile::new().unwrap();
    let run = replay(config, input, output.path());
    assert!(
        run.status.success(),
        "{}",
        String::from_utf8_lossy(&run.stderr)
    );
    let (got, expected) = (flows(output.path()), flows(&file(case, "out.pcap")));
    assert!(
        got.keys().eq(expected.keys()),
        "other flows: {:x?}",
        got.keys()
    );
    for ((flow, got), expected) in got.iter().zip(expected.values()) {
        for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
            assert_eq!(got, expected, "frame {index} of flow {flow:x?}");
        }
        assert_eq!(got.len(), expected.len(), "flow {flow:x?}");
    }
    let mut counters: serde_json::Map<_, _> = serde_json::from_slice(&run.stdout).unwrap();
    counters.retain(|_, count| *count != 0 && *count != json!({}));
    counters.into()
}

macro_rules! cases {
    ($($name:ident $counters:tt)*) => {$(
        #[test]
        fn $name() {
            let case = &stringify!($name).replace('_', "-");
            let counters = assert_replays(case, &file(case, "switch.toml"), &file(case, "in.pcap"));
            assert_eq!(counters, json!($counters));
        }
    )*};
}

cases! {
    rxe_f32_4x1024 {"packets_in": 224, "packets_out": 224, "messages": 56, "completed": 28}
    rxe_i32_1x256_resent {
        "packets_in": 131, "packets_out": 130, "messages": 131, "completed": 64, "resent": 2,
        "drops": {"duplicate": 1},
    }
    roce_psn_wrap {"packets_in": 48, "packets_out": 48, "messages": 24, "completed": 8}
    roce_one_worker {"packets_in": 6, "packets_out": 6, "messages": 6, "completed": 6}
    roce_faults {
        "packets_in": 531, "packets_out": 148, "messages": 71, "completed": 12, "resent": 1,
        "drops": {"bad_icrc": 40, "sequence_violation": 82, "late_copy": 24, "duplicate": 34},
    }
    udp_faults {
        "packets_in": 119, "packets_out": 73, "messages": 113, "completed": 20, "resent": 13,
        "drops": {"late_copy": 6, "duplicate": 40},
    }
    roce_resend_holdoff {
        "packets_in": 12, "packets_out": 8, "messages": 6, "completed": 1, "resent": 2,
        "drops": {"resend_holdoff": 2},
    }
    arp_ping {
        "packets_in": 8, "packets_out": 4, "arp_replies": 2, "ping_replies": 2,
        "drops": {"not_for_us": 3, "bad_crc": 1},
    }
    native_roce {"packets_in": 54, "packets_out": 54, "messages": 54, "completed": 18}
    native_udp {"packets_in": 54, "packets_out": 54, "messages": 54, "completed": 18}
    native_faults {
        "packets_in": 18, "packets_out": 12, "messages": 13, "completed": 2, "resent": 1,
        "drops": {
            "unknown_key": 1, "bad_icrc": 1, "bad_crc": 1, "bad_length": 1, "wrong_source": 1,
            "over_window": 1, "duplicate": 1, "late_copy": 1, "job_failed": 1,
        },
    }
}

const CASE: &str = "roce-psn-wrap";

#[test]
fn a_config_as_people_save_it_gives_the_same_frames() {
    let clean = fs::read_to_string(file(CASE, "switch.toml")).unwrap();
    let typed = (clean.replace(':', "-").replace("-fe", "-FE"))
        .replace("16777213", "0xFF_FFFD")
        .replace('\n', " # a note\r\n");
    let config = tempfile::NamedTempFile::new().unwrap();
    fs::write(&config, format!("\u{feff}{typed}")).unwrap();
    assert_replays(CASE, config.path(), &file(CASE, "in.pcap"));
}

#[test]
fn a_cooked_capture_gives_the_same_frames() {
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_be_bytes()).collect();
    let mut cooked: Vec<u8> = words(&[0xa1b2_3c4d, 0x2_0004, 0, 0, 65535, 113]);
    for frame in frames(&file(CASE, "in.pcap")) {
        let len = frame.len() as u32 + 2;
        cooked.extend(words(&[0, 0, len, len]));
        cooked.extend([&[0, 0, 0, 1, 0, 6], &frame[6..12], &[0, 0], &frame[12..]].concat());
    }
    let input = tempfile::NamedTempFile::new().unwrap();
    fs::write(&input, cooked).unwrap();
    assert_replays(CASE, &file(CASE, "switch.toml"), input.path());
}

#[test]
fn a_capture_that_is_cut_off_is_replayed_up_to_there_and_named() {
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("in"), folder.path().join("out"));
    let whole = fs::read(file(CASE, "in.pcap")).unwrap();
    fs::write(&input, &whole[..whole.len() - 9]).unwrap();
    let run = replay(&file(CASE, "switch.toml"), &input, &output);
    let complaint = String::from_utf8(run.stderr).unwrap();
    assert!(
        complaint.contains("past frame 47: the file is cut off"),
        "{complaint}"
    );
    assert_eq!((run.status.code(), frames(&output).len()), (Some(1), 42));
}

#[test]
fn a_refused_replay_loses_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    for name in ["switch.toml", "in.pcap", "out.pcap"] {
        fs::copy(file(CASE, name), path(name)).unwrap();
    }
    fs::hard_link(path("in.pcap"), path("link")).unwrap();
    for (input, output, cause) in [
        ("in.pcap", "link", "would overwrite the input"),
        ("in.pcap", "switch.toml", "would overwrite the config"),
        ("switch.toml", "out.pcap", "neither pcap nor pcapng"),
    ] {
        let before = fs::read(path(output)).unwrap();
        let run = replay(&path("switch.toml"), &path(input), &path(output));
        assert!(
            String::from_utf8(run.stderr).unwrap().contains(cause),
            "{cause}"
        );
        assert!(!run.status.success() && fs::read(path(output)).unwrap() == before);
    }
}

fn inspect(case: &str, name: &str) -> Vec<Value> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aggswitch"));
    let run = command.args(["inspect", "--json"]).arg(file(case, name));
    let lines = run.output().unwrap().stdout;
    let objects = serde_json::Deserializer::from_slice(&lines).into_iter();
    objects.map(Result::unwrap).collect()
}

#[test]
fn inspect_counts_the_icrcs_that_replay_does() {
    let frames = inspect("roce-faults", "in.pcap");
    let count = |verdict| frames.iter().filter(|f| f["icrc"] == verdict).count();
    assert_eq!((count("ok"), count("bad")), (491, 40));
}

#[test]
fn inspect_cuts_super_frames_and_reads_native_messages() {
    for (case, icrc) in [("native-roce", json!("ok")), ("native-udp", json!(null))] {
        let frames = inspect(case, "in.pcap");
        let expected = json!({
            "frame": 53, "segment": 1, "protocol": case, "kind": "request", "rank": 0,
            "sequence": 17, "call": "allreduce(150 x i32, sum)", "offset": 472, "icrc": icrc,
        });
        for (name, value) in expected.as_object().unwrap() {
            assert_eq!(&frames[53][name], value, "{name}");
        }
    }
}

#[test]
fn a_packet_that_upstreams_client_mislabels_gets_no_answer() {
    let (case, output) = ("udp-mislabelled", tempfile::NamedTempFile::new().unwrap());
    let run = replay(
        &file(case, "switch.toml"),
        &file(case, "in.pcap"),
        output.path(),
    );
    let counters: Value = serde_json::from_slice(&run.stdout).unwrap();
    assert_eq!(counters["drops"], json!({"mislabelled": 2}));
    // Both workers get every packet of the window but number 9, each from its own slot.
    let labels = frames(output.path())
        .into_iter()
        .map(|frame| (frame[44], frame[49]));
    let whole = (0..64).filter(|&id| id != 9).flat_map(|id| [(id, id); 2]);
    assert!(labels.eq(whole));
}

#[test]
fn an_average_of_hosts_is_over_all_their_ranks() {
    let folder = tempfile::tempdir().unwrap();
    let (config, output) = (folder.path().join("toml"), folder.path().join("pcap"));
    let text = fs::read_to_string(file("native-udp", "switch.toml")).unwrap();
    let text = text.replace("window = 4", "window = 4\nranks_by_host = [2, 1, 1]");
    fs::write(&config, text).unwrap();
    assert!(
        replay(&config, &file("native-udp", "in.pcap"), &output)
            .status
            .success()
    );
    // The case's average has 101 f16s. Hosts of up to two have halved theirs, so 4 ranks leave 2.
    let average = |path: &Path| {
        let frame = frames(path)
            .into_iter()
            .find(|it| it.len() == 42 + 36 + 202);
        let halves = frame.unwrap()[42 + 32..][..202].as_chunks().0.to_vec();
        Vec::from_iter(
            halves
                .into_iter()
                .map(|it| half::f16::from_le_bytes(it).to_f32()),
        )
    };
    let pairs = average(&output)
        .into_iter()
        .zip(average(&file("native-udp", "out.pcap")));
    for (of_hosts, of_three) in pairs {
        assert!(
            (of_hosts / of_three - 1.5).abs() < 0.002,
            "{of_hosts}, {of_three}"
        );
    }
}
