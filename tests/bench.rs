//! `aggswitch bench COLLECTIVE`, as a launcher starts it.

use std::process::{Command, Output, Stdio};

use aggswitch::Server;
use serde_json::Value;

/// Runs three ranks with Open MPI's variables, and gives what rank 0 did.
fn bench(args: &str) -> Output {
    let switch = Server::on_loopback().unwrap();
    let start = |rank: &str| {
        Command::new(env!("CARGO_BIN_EXE_aggswitch"))
            .env_clear()
            .envs([
                ("OMPI_COMM_WORLD_RANK", rank),
                ("OMPI_COMM_WORLD_SIZE", "3"),
                ("PMIX_NAMESPACE", "1"),
            ])
            .args(["bench", "--time=0", "--min-iterations=2", "--switch"])
            .arg(switch.address().to_string())
            .args(args.split(' '))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let [first, others @ ..] = ["0", "1", "2"]
        .map(start)
        .map(|rank| rank.wait_with_output().unwrap());
    assert!(
        others
            .iter()
            .all(|other| other.status == first.status && other.stdout.is_empty())
    );
    first
}

fn verified_rows(args: &str) -> Vec<Value> {
    let run = bench(&format!("{args} --json"));
    assert!(
        run.status.success(),
        "{args}: {}",
        String::from_utf8_lossy(&run.stderr)
    );
    let rows = serde_json::Deserializer::from_slice(&run.stdout).into_iter();
    let rows: Vec<Value> = rows.map(Result::unwrap).collect();
    assert!(
        rows.iter()
            .all(|row| row["verified"] == true && row["iterations"] == 2)
    );
    rows
}

#[test]
fn every_collective_type_and_operation_is_verified() {
    // Seven integer types have eight operations, and four float types have five.
    for (collective, kinds) in [
        ("allreduce", 76),
        ("reduce", 76),
        ("reduce-scatter", 76),
        ("broadcast", 11),
        ("allgather", 11),
        ("all-to-all", 11),
    ] {
        let args = format!("{collective} --type=all --op=all --root=2 --sizes=0,30001");
        assert_eq!(verified_rows(&args).len(), 2 * kinds, "{collective}");
    }
    assert_eq!(verified_rows("barrier").len(), 1);
}

#[test]
fn a_narrow_wire_is_verified_with_its_rounding() {
    for args in [
        "allreduce --wire=bf16",
        "reduce --wire=f16",
        "reduce-scatter --wire=bf16",
    ] {
        assert_eq!(
            verified_rows(&format!("{args} --sizes=60KB"))[0]["bytes"],
            60_000
        );
    }
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let table = String::from_utf8(bench("allgather --sizes=1KiB").stdout).unwrap();
    let row: Vec<_> = table.lines().last().unwrap().split_whitespace().collect();
    assert_eq!(
        (&row[..5], &row[8..]),
        (&["1020", "85", "f32", "none", "-1"][..], &["0"][..])
    );
}

#[test]
fn an_impossible_call_is_refused() {
    for (args, cause) in [
        ("allreduce --op=xor", "xor is not defined for f32"),
        ("broadcast --root=3", "root 3 is not a rank"),
        ("allreduce --sizes=2TiB", "less than 1 TiB"),
    ] {
        let complaint = String::from_utf8(bench(args).stderr).unwrap();
        assert!(complaint.contains(cause), "{complaint}");
    }
}
