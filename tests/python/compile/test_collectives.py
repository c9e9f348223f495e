"""Compiled steps keep in step with other processes. One pair runs all the cases."""

import math
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import collective_programs
from collective_programs import CASES, LATE, STEPS, with_both_batches


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    command = sys.executable, collective_programs.__file__
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREMULA_NO_CACHE", "1")
        pair = [subprocess.Popen([*command, str(rank), folder]) for rank in range(2)]
    try:
        assert [process.wait(300) for process in pair] == [0, 0]
    finally:
        for process in pair:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_two_processes_make_the_updates_of_one_with_both_batches(ranks):
    wanted = with_both_batches()
    for results in ranks:
        for name in ("ddp", "ddp_itself", "all_reduce", "whole_program"):
            assert_close(results[name]["got"], wanted)


def test_each_case_has_the_effect_of_the_plain_program(ranks):
    for results in ranks:
        assert_close(*({x: results[x][key] for x in CASES} for key in ("got", "wanted")))


def test_the_work_around_collectives_is_soon_compiled_without_a_warning(ranks):
    for results in ranks:
        for name, parts in (("ddp", 2), ("all_reduce", 2), ("other_collectives", 1)):
            assert sum(calls > STEPS // 3 for _, calls in results[name]["parts"]) >= parts, name
            assert results[name]["warnings"] == [], name
        assert results["ddp_itself"]["eager"] < LATE
        assert results["ddp_itself"]["warnings"] == []
        assert results["ddp_with_options_and_failing_checks"]["parts"]
        assert {"DistributedDataParallel", "step"} <= {*dict(results["whole_program"]["parts"])}


def test_a_program_from_before_the_group_does_not_skip_its_collective(ranks):
    for results in ranks:
        assert results["calls_before_joining"] > 0
        assert_close(results["after_joining"], torch.full((3,), 2 * math.e))


def test_a_dead_peer_is_an_error(ranks):
    assert ranks[0]["has_raised"]
