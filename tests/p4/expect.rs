//! `aggswitch replay --expect`.

use std::process::Output;
use std::time::Duration;

use aggswitch::internals::io::pcap::Writer;
use serde_json::{Value, json};

use super::{aggswitch, frames, golden, text};

/// Messages of two packets. The first answer is a FIRST, and has these offsets.
const CASE: &str = "roce-psn-wrap";
const TTL: usize = 22;
const IP_CHECKSUM: usize = 24;
const OPCODE: usize = 42;
const QPN: std::ops::Range<usize> = 47..50;
const PSN_LOW_BYTE: usize = 53;
const RKEY: usize = 62;
const PAYLOAD: usize = 70;

/// Replays `case` against its own answers, as `change` leaves them.
fn replay(case: &str, flags: &[&str], change: impl FnOnce(&mut Vec<Vec<u8>>)) -> Output {
    let mut captured = frames(&golden(case, "out.pcap"));
    change(&mut captured);
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = Writer::create(file.path()).unwrap();
    for frame in captured {
        writer.write(Duration::ZERO, &frame).unwrap();
    }
    writer.finish().unwrap();
    let mut command = aggswitch();
    command.arg("replay").arg(golden(case, "in.pcap"));
    command.arg("--config").arg(golden(case, "switch.toml"));
    command
        .arg("--expect")
        .arg(file.path())
        .args(flags)
        .output()
        .unwrap()
}

fn verdict(output: &Output, status: i32) -> String {
    let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
    assert_eq!(output.status.code(), Some(status), "{stdout}{stderr}");
    stdout.lines().last().unwrap().into()
}

fn only_difference(case: &str, change: impl FnOnce(&mut Vec<Vec<u8>>)) -> Value {
    let report = verdict(&replay(case, &["--json"], change), 1);
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(
        report["differences"].as_array().unwrap().len(),
        1,
        "{report}"
    );
    report["differences"][0].clone()
}

#[test]
fn a_capture_as_a_chip_gives_it_agrees_but_for_the_icrc() {
    let as_from_a_chip = |frames_out: &mut Vec<Vec<u8>>| {
        frames_out.sort_by_key(|frame| frame[QPN].to_vec());
        for frame in frames_out.iter_mut() {
            *frame.last_mut().unwrap() ^= 1;
            frame.extend(b"FCS!");
        }
        frames_out.splice(..0, frames(&golden(CASE, "in.pcap")));
    };
    let answers = frames(&golden(CASE, "out.pcap")).len();
    let lenient = verdict(&replay(CASE, &["--ignore-icrc"], as_from_a_chip), 0);
    assert!(
        lenient.starts_with(&format!("all answers agree: {answers},")),
        "{lenient}"
    );
    let strict = verdict(&replay(CASE, &[], as_from_a_chip), 1);
    assert!(
        strict.contains("answer 1: ICRC is 0x") && strict.contains("--ignore-icrc"),
        "{strict}"
    );
}

#[test]
fn a_capture_that_has_no_macs_agrees() {
    verdict(
        &replay(CASE, &[], |frames| {
            frames.iter_mut().for_each(|f| f[..6].fill(0))
        }),
        0,
    );
}

#[test]
fn the_first_field_that_differs_is_named_before_any_checksum() {
    for (offsets, field) in [
        (&[5][..], "Ethernet destination"),
        (&[IP_CHECKSUM], "IP checksum"),
        (&[TTL, IP_CHECKSUM], "IP TTL"),
        (&[IP_CHECKSUM, OPCODE], "BTH opcode"),
        (&[PSN_LOW_BYTE, PAYLOAD], "BTH PSN"),
        (&[RKEY], "RETH rkey"),
        (&[PAYLOAD + 4 * 63], "value 63"),
    ] {
        let found = only_difference(CASE, |frames| {
            offsets.iter().for_each(|&at| frames[0][at] ^= 1)
        });
        let place = json!([found["field"], found["answer"], found["frame"]]);
        assert_eq!(place, json!([field, 1, 1]));
    }
    let found = only_difference(CASE, |frames| frames[0][TTL] = 63);
    assert_eq!(
        json!([found["emulator"], found["capture"]]),
        json!(["0x40", "0x3f"])
    );
}

#[test]
fn missing_extra_and_short_answers_are_differences() {
    assert_eq!(
        only_difference(CASE, |frames| drop(frames.pop()))["cause"],
        "missing"
    );
    assert_eq!(
        only_difference(CASE, |frames| frames.push(frames[0].clone()))["cause"],
        "extra"
    );
    let short = only_difference(CASE, |frames| frames[0].truncate(PAYLOAD + 8));
    assert_eq!(
        json!([short["field"], short["capture"]]),
        json!(["value 1", "nothing"])
    );
    for len in 0..PAYLOAD {
        verdict(&replay(CASE, &[], |frames| frames[0].truncate(len)), 1);
    }
}

#[test]
fn udp_answers_are_compared_by_slot() {
    verdict(&replay("udp-faults", &[], |_| ()), 0);
    let found = only_difference("udp-faults", |frames| frames[0][50] ^= 1);
    assert!(found["field"] == "e0" && found["slot"].is_u64(), "{found}");
}

#[test]
fn having_nothing_to_compare_is_no_success() {
    assert!(verdict(&replay("arp-ping", &[], |_| ()), 1).starts_with("nothing to compare"));
}

#[test]
fn the_output_never_overwrites_the_expected_capture() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let len = std::fs::copy(golden(CASE, "out.pcap"), &file).unwrap();
    let mut command = aggswitch();
    command.arg("replay").arg(golden(CASE, "in.pcap"));
    command.arg("--config").arg(golden(CASE, "switch.toml"));
    command
        .arg("--expect")
        .arg(file.path())
        .arg("--output")
        .arg(file.path());
    assert!(text(&command.output().unwrap().stderr).contains("would overwrite"));
    assert_eq!(file.path().metadata().unwrap().len(), len);
}
