//! Outputs that are closed, full, unread or shared, which may cost text and nothing else.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddrV4;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::aggswitch;
use crate::processes::*;

const CASE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/pcaps/udp-faults");

fn full_disk() -> Stdio {
    File::options()
        .write(true)
        .open("/dev/full")
        .unwrap()
        .into()
}

fn closed_pipe() -> Stdio {
    std::io::pipe().unwrap().1.into()
}

#[test]
fn a_log_that_cannot_be_written_costs_no_service() {
    let _turn = keep_deadlines();
    let (_reader, mut unread) = std::io::pipe().unwrap();
    fcntl_setfl(&unread, OFlags::NONBLOCK).unwrap();
    while unread.write(&[b'\n'; 4096]).is_ok() {}
    fcntl_setfl(&unread, OFlags::empty()).unwrap();

    for log in [full_disk(), closed_pipe(), unread.into()] {
        let mut command = aggswitch(&["run", "--json", "--listen=127.0.0.1:0"]);
        let child = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let mut switch = Process::adopt(child);
        let mut line = String::new();
        let mut output = BufReader::new(switch.child.stdout.as_mut().unwrap());
        output.read_line(&mut line).unwrap();
        let ready: serde_json::Value = serde_json::from_str(&line).unwrap();
        let address: SocketAddrV4 = ready["listen"].as_str().unwrap().parse().unwrap();

        a_job_succeeds(address, "before");
        // What a terminal does as it closes.
        kill_process(Pid::from_child(&switch.child), Signal::HUP).unwrap();
        a_job_succeeds(address, "after");
        switch.signal(Signal::TERM);
        assert!(switch.end().success());
    }
}

#[test]
fn no_command_panics_on_an_output_that_is_closed_or_full() {
    let switch = Switch::start(&[]);
    let (at, config) = (
        format!("--switch={}", switch.address),
        format!("--config={CASE}/switch.toml"),
    );
    let input = format!("{CASE}/in.pcap");
    for args in [
        &["--help"][..],
        &["demo", "--in-process", "--size=4", "--pcap=/dev/null"],
        &["demo", "--in-process", "--size=4", "--json"],
        &["bench", "pipeline", "--time=1ms"],
        &[
            "bench",
            "barrier",
            "--rank=0",
            "--workers=1",
            "--time=1ms",
            &at,
        ],
        &["inspect", &input],
        &["inspect", "/no/such/file"],
        &["replay", &config, &input, "--output=/dev/null"],
        &["status", &at],
        &["faults", &at],
        &["capture", "--output=/dev/null", "--duration=1ms", &at],
        &["doctor"],
    ] {
        for broken in [full_disk, closed_pipe] {
            for output in [broken(), Stdio::null()] {
                let status = aggswitch(args).stdout(output).stderr(broken()).status();
                assert!(matches!(status.unwrap().code(), Some(0 | 1)), "{args:?}");
            }
        }
    }
}

#[test]
fn a_capture_overwrites_no_token_and_no_config() {
    let folder = tempfile::tempdir().unwrap();
    let (token, config) = (folder.path().join("token"), folder.path().join("config"));
    fs::write(&token, "sesame").unwrap();
    fs::copy(format!("{CASE}/switch.toml"), &config).unwrap();
    let before = [&token, &config].map(|path| fs::read(path).unwrap());
    let switch = Switch::start(&[]);
    let at = format!("--switch={}", switch.address);
    for args in [
        &[
            "run",
            "--listen=127.0.0.1:0",
            "--token-file=token",
            "--pcap=./token",
        ][..],
        &["run", "--iface=none", "--config=config", "--pcap=./config"],
        &[
            "capture",
            "--token-file=token",
            "--output=token",
            "--count=0",
            &at,
        ],
    ] {
        let mut process = Process::start(aggswitch(args).current_dir(&folder));
        assert_eq!(process.end().code(), Some(1));
        assert!(
            process.log().contains("would overwrite"),
            "{}",
            process.log()
        );
    }
    assert_eq!(
        [&token, &config].map(|path| fs::read(path).unwrap()),
        before
    );
}

#[test]
fn a_capture_on_standard_output_is_whole_and_one_in_an_old_file_is_private() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
    let replay = |output: &std::path::Path| {
        let mut command = aggswitch(&["replay", "--config=switch.toml", "in.pcap", "--output"]);
        command.arg(output).current_dir(CASE).output().unwrap()
    };
    let (to_file, to_pipe) = (replay(file.path()), replay("/dev/stdout".as_ref()));
    assert!(to_pipe.stdout == fs::read(&file).unwrap());
    assert_eq!(to_pipe.stderr, to_file.stdout);
    assert_eq!(
        fs::metadata(&file).unwrap().permissions().mode() & 0o777,
        0o600
    );
}
