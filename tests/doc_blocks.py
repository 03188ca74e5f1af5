"""Runs the code blocks of a documentation page."""

import re
import sys
import tomllib
from contextlib import chdir
from types import ModuleType

import pytest

import torchmdp


def run_code_blocks(page_name, python_blocks, toml_blocks, working_directory):
    """Run the Python blocks in one namespace, and then each TOML block as an eager experiment of 3 episodes.

    A `module:Class` in a TOML block resolves to the class that the Python blocks define.
    """
    module_names = re.findall(r'"(\w+):\w+"', "".join(toml_blocks))
    module = ModuleType(module_names[0] if module_names else "documentation_page")
    with chdir(working_directory), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(sys.modules, module.__name__, module)
        for code_block in python_blocks:
            exec(compile(code_block, page_name, "exec"), vars(module))
        for code_block in toml_blocks:
            # The `auto` engine selects by `planned_episodes`, so it would compile some of these experiments.
            assert torchmdp.run(tomllib.loads(code_block), episodes=3, seeds=2, engine="eager", progress=False).finished
