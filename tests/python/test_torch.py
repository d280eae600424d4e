"""The PyTorch backend. What the ranks do is in programs/scenarios.py."""

import json
import re
import signal
import sys

import pytest
from support import EXAMPLES, PROGRAMS, in_lab, needs_torch, output_of

pytestmark = needs_torch

SCENARIOS = re.findall(r"@ranks\(\d\)\ndef (\w+)", (PROGRAMS / "scenarios.py").read_text())
# The ranks that are not to end with status 0.
VICTIMS = {
    "a_rank_with_children_is_killed": {2: -signal.SIGKILL},
    "the_shards_rank_is_killed": {0: -signal.SIGKILL},
    "a_rank_raises_during_training": {0: 1},
    "a_rank_exits_while_another_receives": {0: 3},
}


def launch(folder, *scenarios, **variables):
    command = [sys.executable, PROGRAMS / "launch.py", "scenarios", folder, *scenarios]
    return json.loads(output_of(*command, **variables))


def assert_ended_well(name, ending):
    statuses = ending["statuses"]
    wanted = [VICTIMS.get(name, {}).get(rank, 0) for rank in range(len(statuses))]
    assert statuses == wanted, "\n".join(ending["logs"])


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("logs"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_with_an_embedded_shard(endings, name):
    assert_ended_well(name, endings[name])


@pytest.mark.parametrize("shares", ["1", "0"])
def test_with_a_switch(switch, tmp_path, shares):
    names = ["every_collective", "a_group_is_made_again", "a_rank_with_children_is_killed"]
    endings = launch(tmp_path, *names, AGGSWITCH=switch.address, AGGSWITCH_SHARED_MEMORY=shares)
    for name in names:
        assert_ended_well(name, endings[name])


def test_each_of_four_hosts_runs_a_shard():
    output = in_lab("--workers=4", "--no-switch", "--", sys.executable, PROGRAMS / "hosts.py")
    lists = re.findall(r"^[\d.:,]+$", output, re.MULTILINE)
    assert len(lists) == 4 and len(set(lists)) == 1, output
    hosts = {shard.split(":")[0] for shard in lists[0].split(",")}
    assert len(hosts) == 4 and "127.0.0.1" not in hosts


def test_subgroups_find_their_own_hosts():
    rack = ["--workers=2", "--ranks-per-host=2", "--no-switch"]
    assert in_lab(*rack, "--", sys.executable, PROGRAMS / "tiers.py").split() == ["right"] * 4


def test_the_example_learns_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    output = output_of(
        *torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", EXAMPLES / "ddp.py"
    )
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 5 and losses[-1] < losses[0] / 10
