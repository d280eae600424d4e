"""Two launches never share a job, and one never splits."""

import shutil
import socket
import sys
import time

import pytest
from support import PROGRAMS, in_lab, needs_torch, output_of, started

TAGGED = PROGRAMS / "tagged.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
# Rank 0 of the first launch and rank 1 of the second are there together, before the other two.
ORDERS = {1: ["1:10.1"], 10: ["0:1.1", "1:1.0"]}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def assert_right(process, tag, ranks):
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, output) == (0, f"{tag} is right\n" * ranks), errors


@pytest.mark.parametrize("others", [{}, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}])
def test_ranks_that_nothing_identifies_are_told_what_to_set(switch, tmp_path, others):
    variables = {"AGGSWITCH": switch.address, "RANK": 0, "WORLD_SIZE": 2, **others}
    with started(sys.executable, TAGGED, 1, tmp_path, **variables) as process:
        assert "set AGGSWITCH_JOB" in process.communicate(timeout=60)[1]


def test_a_job_of_one_needs_no_name(switch, tmp_path):
    variables = {"AGGSWITCH": switch.address, "RANK": 0, "WORLD_SIZE": 1}
    assert output_of(sys.executable, TAGGED, 1, tmp_path, **variables) == "1 is right\n"


@pytest.mark.parametrize("name", ["", "shared"])
@pytest.mark.parametrize(
    "mpirun", ["mpirun.mpich", "mpirun.openmpi --allow-run-as-root --oversubscribe"]
)
def test_two_mpi_launches_stay_apart(switch, tmp_path, mpirun, name):
    if not shutil.which(mpirun.split()[0]):
        pytest.skip(f"no {mpirun.split()[0]}")
    variables = {"AGGSWITCH": switch.address, "AGGSWITCH_JOB": name}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}

    def launch(tag):
        command = [*mpirun.split(), "-n", 2, sys.executable, TAGGED, tag, tmp_path, *ORDERS[tag]]
        (tmp_path / str(tag)).mkdir()
        return started(*command, TMPDIR=tmp_path / str(tag), **variables)

    with launch(1) as first, launch(10) as second:
        assert_right(first, 1, 2)
        assert_right(second, 10, 2)


@needs_torch
def test_two_hosts_that_each_run_torchrun_on_one_port_stay_apart(tmp_path):
    script = f"""[ $RANK = 0 ] && set -- 1 {tmp_path} {" ".join(ORDERS[1])} \\
        || set -- 10 {tmp_path} {" ".join(ORDERS[10])}
        exec {" ".join(TORCHRUN)} --nproc-per-node=2 --master-port=29500 {TAGGED} "$@" """
    lines = in_lab("--workers=2", "--", "sh", "-c", script).splitlines()
    assert sorted(lines) == ["1 is right"] * 2 + ["10 is right"] * 2


def node(switch, rank, master, *arguments):
    place = [f"--node-rank={rank}", f"--master-addr={master[0]}", f"--master-port={master[1]}"]
    return started(*TORCHRUN, "--nnodes=2", *place, TAGGED, *arguments, AGGSWITCH=switch.address)


@needs_torch
def test_a_slow_rank_of_a_failed_launch_stays_out_of_the_rerun(switch, tmp_path):
    """The rerun's nodes also spell the master differently."""
    port = free_port()
    master = ("127.0.0.1", port)
    with node(switch, 1, master, 1, tmp_path, "1:10.0") as slow:
        with node(switch, 0, master, 1, tmp_path, "0:never") as failing:
            while len(list(tmp_path.glob("1.*.up"))) < 2:
                assert failing.poll() is None, failing.communicate()
                time.sleep(0.05)
            failing.terminate()
            failing.wait(60)
        with (
            node(switch, 0, ("localhost", port), 10, tmp_path) as first,
            node(switch, 1, master, 10, tmp_path, "1:1.1") as second,
        ):
            assert_right(first, 10, 1)
            assert_right(second, 10, 1)
        assert "the launch that started this rank is over" in slow.communicate(timeout=60)[1]
