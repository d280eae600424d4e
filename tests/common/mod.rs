//! What the integration tests share.

#![allow(dead_code, reason = "each test program uses only some of this")]

use std::io::Write;
use std::process::Command;

use aggswitch::internals::io::netns;

/// Says that the current test cannot run here. Under CI, where everything must run, it fails instead.
pub fn skip(reason: impl std::fmt::Display) {
    let test = test_name();
    let in_ci = std::env::var_os("CI").is_some_and(|value| !value.is_empty());
    assert!(!in_ci, "{test} cannot run: {reason}");
    // Unlike `eprintln!`, this is not captured by the test harness.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {reason}");
}

/// Whether commands such as `aggswitch lab` can make namespaces here. If not, the test has skipped.
pub fn namespaces_work() -> bool {
    netns::is_privileged() || netns::probe_user_namespace().map_err(skip).is_ok()
}

/// Whether this process can make namespaces. If not, the current test has been run again, to its end,
/// as root in a user namespace (or has skipped), and should return:
/// `if !common::privileged() { return; }`.
pub fn privileged() -> bool {
    if netns::is_privileged() {
        return true;
    }
    if namespaces_work() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args([&test_name(), "--exact", "--include-ignored"]);
        let output = netns::start_as_root(&mut again).output().unwrap();
        std::io::stderr().write_all(&output.stderr).unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("test result: ok. 1 passed"), "{report}");
    }
    false
}

fn test_name() -> String {
    std::thread::current().name().unwrap_or("test").to_owned()
}
