//! Tokens, secrets and cookies.

use std::io::ErrorKind;
use std::net::SocketAddrV4;

use aggswitch::control::Secret;
use aggswitch::internals::io::control::proto::switch_event::Event as Reply;
use aggswitch::internals::protocol::collective::{Call, Chunk, Collective};
use aggswitch::internals::protocol::wire::native::Kind;
use aggswitch::internals::server::status::Symptom;
use aggswitch::internals::tools::admin::Admin;
use aggswitch::lab::{Rack, RackOptions};
use aggswitch::server::ServerOptions;
use aggswitch::{DataType, Group, Server};

use crate::harness::{Bridged, aggswitch, check_sum, output, ranks};
use crate::processes::*;
use crate::raw::{self, joining, receive, send};
use crate::seeing::scrape;

#[test]
fn listening_beyond_loopback_needs_a_token_or_a_flag() {
    if !crate::common::privileged() {
        return;
    }
    let rack = Rack::new(0, RackOptions::default()).unwrap();
    rack.namespace().enter().unwrap();
    let run = || aggswitch(&["run", "--json", "--listen=0.0.0.0:0"]);
    let mut refused = Process::start(run().env("AGGSWITCH_TOKEN", " "));
    assert_eq!(refused.end().code(), Some(1));
    assert!(refused.log().contains("needs a token"));
    Switch::from(run().env("AGGSWITCH_TOKEN", "sesame"));
    Switch::from(run().arg("--no-token"));
}

#[test]
fn joins_captures_and_faults_need_the_token_even_from_the_same_host() {
    let folder = tempfile::tempdir().unwrap();
    let (token, capture) = (folder.path().join("token"), folder.path().join("old.pcap"));
    std::fs::write(&token, "\u{feff}sesame\r\n").unwrap();
    std::fs::write(&capture, "kept").unwrap();
    let switch = Switch::start(&["--token-file", token.to_str().unwrap()]);

    let mut config = named(switch.address, "job", 0, 1);
    assert!(refusal(&config).contains("needs its token"));
    config.token = Secret::new("barley");
    assert!(refusal(&config).contains("not this switch's"));
    config.token = Secret::new("sesame");
    check_sum(&mut Group::join(&config).unwrap(), 10);

    let capturing = ["capture", "--duration=0", "-o", capture.to_str().unwrap()];
    for args in [&capturing[..], &["faults"], &["faults", "loss=1"]] {
        let mut refused = Process::start(&mut switch.command(args));
        assert_eq!(refused.end().code(), Some(1));
        assert!(refused.log().contains("needs its token"));
    }
    assert_eq!(std::fs::read(&capture).unwrap(), b"kept");
    assert!(status(switch.address).faults.is_empty());
    output(switch.command(&capturing).env("AGGSWITCH_TOKEN", "sesame"));
    output(switch.command(&["faults"]).arg("--token-file").arg(&token));
}

#[test]
fn another_host_sees_and_changes_nothing_without_the_token() {
    if !crate::common::privileged() {
        return;
    }
    for token in [None, Some("sesame")] {
        let options = ServerOptions {
            token: token.and_then(Secret::new),
            metrics: Some(SocketAddrV4::new(Rack::BRIDGE_IP, 0)),
            ..ServerOptions::default()
        };
        let Bridged { server, rack } = &Bridged::with(1, RackOptions::default(), options);
        // Whether status, metrics, faults and capture are allowed.
        let allowed = |shown: Option<&str>| {
            let admin = Admin::connect(server.address(), shown.and_then(Secret::new)).unwrap();
            let file = tempfile::NamedTempFile::new().unwrap();
            [
                admin.status().is_ok(),
                scrape(server.metrics_address().unwrap(), shown).contains("aggswitch_jobs"),
                admin.faults().is_ok(),
                admin.capture(file.path(), 0, async {}).is_ok(),
            ]
        };
        rack.hosts()[0].namespace().enter().unwrap();
        assert_eq!(allowed(None), [false; 4]);
        assert_eq!(allowed(Some("barley")), [false; 4]);
        assert_eq!(allowed(Some("sesame")), [token.is_some(); 4]);
        rack.namespace().enter().unwrap();
        let is_open = token.is_none();
        assert_eq!(allowed(None), [true, true, is_open, is_open]);
    }
}

#[test]
fn a_stranger_without_the_secret_neither_joins_a_job_nor_harms_it() {
    let server = Server::on_loopback().unwrap();
    let config = |job, rank, secret| {
        let mut config = named(server.address(), job, rank, 2);
        config.secret = Secret::new(secret);
        config
    };
    ranks(2, |rank| {
        if rank == 1 {
            eventually(|| server.has_jobs().then_some(()));
            for (rank, guess) in [(0, ""), (1, ""), (1, "barley")] {
                assert!(refusal(&config("job", rank, guess)).contains("has a secret"));
            }
        }
        check_sum(
            &mut Group::join(&config("job", rank, "sesame")).unwrap(),
            10,
        );
    });
    let _squatter = raw::Rank::admitted(server.address(), joining("taken", 0, 2));
    assert!(refusal(&config("taken", 1, "sesame")).contains("created with no secret"));
}

#[test]
fn results_go_only_to_the_address_that_echoed_its_cookie() {
    let server = Server::on_loopback().unwrap();
    let rank = raw::Rank::registered(server.address(), joining("job", 0, 1));
    let (own, other) = (rank.socket(), rank.socket());
    let call = Call::new(Collective::Allreduce, DataType::U8, 4);
    let chunk = Chunk {
        call,
        offset: 0,
        span: 4,
    };
    let request = rank.header(Kind::Request, 0).describing(chunk.descriptor());
    let has_dropped = |reason, count| {
        eventually(|| (dropped(server.address(), reason) == count).then_some(()));
    };

    // The key is not enough, and neither is a cookie that was sent elsewhere.
    let confirm = rank.header(Kind::Confirm, rank.cookie(&own));
    send(&other, confirm, &[]);
    has_dropped("bad_cookie", 1);
    send(&own, request, b"soon");
    has_dropped("wrong_source", 1);

    rank.get_ready(&own);
    assert!(matches!(rank.stream.reply(), Some(Reply::Start(_))));
    for header in [rank.header(Kind::Hello, 0), confirm, request] {
        send(&other, header, b"fake");
    }
    has_dropped("wrong_source", 4);
    send(&own, request, b"true");
    assert_eq!(receive(&own, Kind::Answer).1, b"true");
    other.set_nonblocking(true).unwrap();
    let nothing = other.recv(&mut [0]).unwrap_err();
    assert_eq!(nothing.kind(), ErrorKind::WouldBlock);
}

#[test]
fn keys_and_secrets_stay_out_of_status_metrics_and_logs() {
    let mut command = aggswitch(&["run", "--json", "--listen=127.0.0.1:0"]);
    let command = command.arg("--metrics=127.0.0.1:0");
    let switch = Switch::from(command.env("AGGSWITCH_LOG", "trace"));
    let mut join = joining("job", 0, 2);
    join.secret = b"sesame".into();
    let rank = raw::Rank::registered(switch.address, join);
    diagnosis(switch.address, Symptom::NothingSeen);
    let mut shown = output(&mut switch.command(&["status"]));
    shown += &output(&mut switch.command(&["status", "--json"]));
    shown += &scrape(switch.metrics.unwrap(), None);
    let key = rank.key.0;
    drop(rank);
    shown += &eventually(|| Some(switch.process.log()).filter(|log| log.contains("died")));
    for secret in [key.to_string(), format!("{key:x}"), "sesame".into()] {
        assert!(!shown.contains(&secret));
    }
}

#[test]
fn another_user_neither_captures_nor_injects_faults_nor_joins_a_job() {
    use std::os::unix::process::CommandExt;
    if !rustix::process::geteuid().is_root() {
        return crate::common::skip("only root can be two users");
    }
    // Where the other user can run it.
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("aggswitch");
    std::fs::copy(env!("CARGO_BIN_EXE_aggswitch"), &program).unwrap();
    let everyone = std::os::unix::fs::PermissionsExt::from_mode(0o755);
    std::fs::set_permissions(&folder, everyone).unwrap();
    let by = |user, args: &[&str]| {
        let mut command = std::process::Command::new(&program);
        command.args(args).uid(user).env("AGGSWITCH_TIMEOUT", "5s");
        // A child that another test is starting may still hold the copy open.
        eventually(|| std::process::Command::new(&program).output().ok());
        command
    };
    let switch = Switch::from(&mut by(1001, &["run", "--json", "--listen=127.0.0.1:0"]));
    let at = format!("--switch={}", switch.address);
    let complaint = |user, args: &[&str]| {
        let output = by(user, args).arg(&at).output().unwrap();
        (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap())
    };
    for args in [
        &["faults", "loss=0"][..],
        &["capture", "--output=/dev/null", "--count=0"],
    ] {
        assert!(
            complaint(1002, args)
                .unwrap()
                .contains("only its own user and root")
        );
        assert_eq!([complaint(1001, args), complaint(0, args)], [None, None]);
    }
    assert_eq!(complaint(1002, &["status"]), None);

    let _first = raw::Rank::admitted(switch.address, joining("job", 0, 2));
    let second = ["bench", "barrier", "--job=job", "--rank=1", "--workers=2"];
    assert!(complaint(1002, &second).unwrap().contains("another user's"));
}

#[test]
fn idle_connections_keep_no_job_out_and_are_closed() {
    use std::io::Read;
    let _turn = keep_deadlines();
    let switch = Switch::start(&["--metrics=127.0.0.1:0"]);
    let (current, maximum) = (Some(128), Some(128));
    let pid = rustix::process::Pid::from_child(&switch.process.child);
    let limit = rustix::process::Rlimit { current, maximum };
    rustix::process::prlimit(Some(pid), rustix::process::Resource::Nofile, limit).unwrap();
    let mut resting = join(switch.address, "resting", 2);

    let doors = [switch.address, switch.metrics.unwrap()]
        .into_iter()
        .cycle();
    let idle = Vec::from_iter(
        doors
            .take(300)
            .map(|at| std::net::TcpStream::connect(at).unwrap()),
    );
    a_job_succeeds(switch.address, "new");
    for mut stream in idle {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let end = stream.read_to_end(&mut Vec::new());
        assert!(!end.is_err_and(|error| error.kind() == ErrorKind::WouldBlock));
    }
    each(&mut resting, |group| check_sum(group, 10));
}
