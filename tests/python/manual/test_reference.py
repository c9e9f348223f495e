"""docs/api.md agrees with the source."""

import re
from pathlib import Path

import pytest
import torch

import poptorch
import tremula
from poptorch._differences import Difference

ROOT = Path(__file__).parents[3]
REFERENCE = (ROOT / "docs/api.md").read_text()

VARIABLE_USES = (
    r'(?:environ\[|environ\.\w+\(|getenv\(|is_set\(|setting\(|count_in\()\s*"([A-Z][A-Z\d_]+)"',
    r'"(\w+)" (?:not )?in os\.environ',
    r'"(TREMULA_\w+)"',
)
# The source puts these names together, or picks them by a prefix.
COMPUTED_VARIABLES = {"RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "GLOO_SOCKET_IFNAME"}


def variables_in_the_source():
    files = [*ROOT.glob("python/**/*.py"), *ROOT.glob("src/**/*.cpp"), *ROOT.glob("src/**/*.h")]
    source = "\n".join(file.read_text() for file in files)
    return {name for use in VARIABLE_USES for name in re.findall(use, source)} | COMPUTED_VARIABLES


def defined_in(page):
    """The names in capitals that start a row of a table."""
    first_cells = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    return re.findall(r"`([A-Z][A-Z\d_]+)`", " ".join(first_cells))


def test_each_environment_variable_has_one_row():
    section = REFERENCE.partition("## Environment variables")[2]
    assert sorted(defined_in(section)) == sorted(variables_in_the_source())


def test_other_pages_define_no_variable_and_name_only_real_ones():
    variables = variables_in_the_source()
    constants = set(re.findall(r"TREMULA_\w+", (ROOT / "include/tremula.h").read_text()))
    constants |= set(re.findall(r"option\((\w+)", (ROOT / "CMakeLists.txt").read_text()))
    for page in {*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")} - {ROOT / "docs/api.md"}:
        text = page.read_text()
        assert variables.isdisjoint(defined_in(text)), page
        if page.name != "CHANGELOG.md":  # it also names those that are gone
            assert set(re.findall(r"\bTREMULA_\w+", text)) <= variables | constants, page


def test_each_public_name_is_described():
    described = set(re.findall(r"`(?:tremula\.)?(\w+)[`(]", REFERENCE))
    assert set(tremula.__all__) - described == set()


def test_each_difference_from_eager_has_its_row():
    page = (ROOT / "docs/compatibility.md").read_text()
    assert [x.name for x in Difference if "| {} | {} |".format(*x.value) not in page] == []


def test_both_front_ends_raise_the_exported_error():
    assert poptorch.Error is tremula.Error
    step = tremula.compile(lambda x: x * x.numpy().max(), strict=True)
    with pytest.raises(tremula.Error) as caught:
        for _ in range(8):
            step(torch.randn(16))
    assert caught.value.location.startswith(f"{__file__}:")
    assert caught.value.message in str(caught.value)
