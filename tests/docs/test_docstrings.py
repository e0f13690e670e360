"""What help() shows of the public API. For the integrations, see frameworks/test_docstrings.py."""

import inspect
import pydoc

import pytest
from torch.utils.data import DataLoader

import dali_adapt
from dali_adapt import DaliLoader, transforms

from .docstrings import check_docstring, check_types, public_objects, run_examples

PUBLIC = {
    name: (value, module)
    for module in (transforms, dali_adapt)
    for name, value in public_objects(module).items()
}
WITH_EXAMPLES = [name for name, (value, _) in PUBLIC.items() if ">>>" in (value.__doc__ or "")]


def test_members_and_results_are_found():
    members = {"DaliLoader.state_dict", "DaliLoader.timeout", "Normalize.fit", "Source.fields"}
    assert {*members, "Pad.__call__", "Stats", "Comparison.speedup"} <= set(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_documented_and_typed(name):
    check_docstring(name, *PUBLIC[name])
    check_types(name, *PUBLIC[name])


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_docstrings_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(name, PUBLIC[name][0])


def test_help_and_dir_show_the_attributes_of_a_data_loader():
    attributes = set(inspect.signature(DataLoader).parameters) - {"shuffle"}
    assert attributes <= set(dir(DaliLoader([0])))
    shown = pydoc.plaintext.docclass(DaliLoader)
    assert attributes <= {line.strip(" |") for line in shown.splitlines()}
