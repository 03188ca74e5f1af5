"""Checks backward compatibility: the code blocks of the docs of release 0.2.0 run unchanged."""

import tomllib
from pathlib import Path

import pytest

from doc_blocks import run_code_blocks

BLOCKS_BY_PAGE = tomllib.loads(Path(__file__).with_name("doc_blocks_0.2.0.toml").read_text(encoding="utf-8"))


@pytest.mark.parametrize("page_name", BLOCKS_BY_PAGE)
def test_released_code_blocks_run(page_name, tmp_path):
    run_code_blocks(page_name, **BLOCKS_BY_PAGE[page_name], working_directory=tmp_path)
