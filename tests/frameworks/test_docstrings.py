"""The docstrings of the integrations, which cannot be imported without their frameworks."""

import pytest

from dali_adapt import integrations

from ..docs.docstrings import check_docstring, check_types, public_objects, run_examples
from ..helpers import require


@pytest.mark.parametrize("framework", integrations.__all__)
def test_an_integration_is_documented_and_typed(framework, accelerate, tmp_path, monkeypatch):
    require(framework)
    monkeypatch.chdir(tmp_path)
    module = getattr(integrations, framework)
    for name, value in public_objects(module).items():
        check_docstring(name, value, module)
        check_types(name, value, module)
        run_examples(name, value)
        accelerate.state.AcceleratorState._reset_state(True)  # each example is a program
