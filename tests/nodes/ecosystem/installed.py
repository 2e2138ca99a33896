"""Programs that the tests of this folder borrow from the host's PATH."""

import shutil
import unittest
from pathlib import Path


def needs(*programs):
    lacking = [program for program in programs if not shutil.which(program)]
    return unittest.skipIf(lacking, f"there is no {' or '.join(lacking)} on PATH")


def prefix_of(program):
    """Its conda or virtual environment, which nodes get at the same path."""
    prefix = Path(shutil.which(program)).resolve().parents[1]
    assert not prefix.is_relative_to("/usr"), f"install {program} in a folder of its own"
    return prefix
