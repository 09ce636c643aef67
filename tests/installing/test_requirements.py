"""`make extras` and `make versions`, which are too slow for every run, cover what pyproject.toml offers."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from installing.extras import ROOT, USES

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_every_extra_is_tried_and_every_one_that_is_named_exists():
    assert USES.keys() == PROJECT["optional-dependencies"].keys()
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("mmsp/**/*.py")]
    lists = [found for file in files for found in re.findall(r'"\.\[([a-z,]+)\]"', file.read_text())]
    assert lists and set(",".join(lists).split(",")) <= USES.keys()


@pytest.mark.parametrize("name", ["torch", "transformers"])
def test_the_releases_that_are_tried_are_the_ends_of_the_allowed_range(name):
    (requirement,) = (each for each in map(Requirement, PROJECT["dependencies"]) if each.name == name)
    bounds = {bound.operator: Version(bound.version) for bound in requirement.specifier}
    oldest, newest = map(Version, re.findall(rf'"{name}==([\d.]*\d)', (ROOT / "Makefile").read_text())[:2])
    assert bounds == {">=": oldest, "<": Version(f"{newest.major}.{newest.minor + 1}")}
