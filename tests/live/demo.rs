//! `aggswitch demo`, as a newcomer runs it.

use serde_json::Value;

use crate::common;
use crate::harness::{aggswitch, output};

fn demo(args: &[&str]) -> Value {
    let result: Value =
        serde_json::from_str(&output(aggswitch(&["demo", "--json"]).args(args))).unwrap();
    assert_eq!(result["verified"], true, "{args:?}");
    result
}

fn verify_on_a_bridge(sizes: &[&str], counts: &[&str]) {
    if !common::namespaces_work() {
        return;
    }
    for transport in ["roce", "udp"] {
        for (workers, size) in counts
            .iter()
            .flat_map(|count| sizes.iter().map(move |size| (count, size)))
        {
            for loss in ["0", "5%"] {
                let result = demo(&[
                    "--transport",
                    transport,
                    "--workers",
                    workers,
                    "--size",
                    size,
                    "--loss",
                    loss,
                ]);
                assert_eq!(result["rack"], "bridge");
                if *size != "4" {
                    assert_eq!(result["resent"] != 0, loss != "0", "{result}");
                }
            }
        }
    }
}

#[test]
fn verifies_small_and_odd_sizes() {
    verify_on_a_bridge(&["4", "100003"], &["1", "2", "8", "32"]);
}

#[test]
fn verifies_64_mib() {
    verify_on_a_bridge(&["64MiB"], &["2"]);
}

#[test]
fn the_in_process_rack_writes_the_same_valid_roce() {
    let folder = tempfile::tempdir().unwrap();
    let pcap = folder.path().join("demo.pcap");
    let pcap = pcap.to_str().unwrap();
    let result = demo(&[
        "--in-process",
        "--workers",
        "3",
        "--size",
        "40560",
        "--pcap",
        pcap,
    ]);
    assert_eq!(result["rack"], "in-process");
    let frames = output(&mut aggswitch(&["inspect", "--json", pcap]));
    let frames: Vec<Value> = frames
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(frames.len(), 2 * 3 * 10);
    assert!(frames.iter().all(|frame| frame["icrc"] == "ok"));
}
