#![no_main]

#[allow(dead_code)]
#[path = "../../tests/shared/targets.rs"]
mod targets;

use std::sync::LazyLock;

use aggswitch::Server;

static SWITCH: LazyLock<Server> = LazyLock::new(|| Server::on_loopback().unwrap());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    targets::join(SWITCH.address(), data);
});
