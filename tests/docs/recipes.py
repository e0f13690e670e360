"""Reading the recipe pages, and running one recipe as a user would."""

import contextlib
import re
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ..helpers import ROOT

_FOLDED = re.compile(r"<details.*?</details>", re.S)


@dataclass(frozen=True)
class Recipe:
    page: str
    heading: str
    text: str

    @property
    def anchor(self):
        return self.heading.lower().replace(" ", "-")

    @property
    def test_name(self):
        return "test_" + self.anchor.replace("-", "_")

    @property
    def code(self):
        return _code_in(_FOLDED.sub("", self.text))

    def make_data(self):
        self._execute(_code_in("".join(_FOLDED.findall(self.text))))

    def run_code(self, seed=0):
        """Its names are apart from the folded block's, so a user can copy it alone."""
        torch.manual_seed(seed)
        return self._execute(self.code)

    def run(self):
        self.make_data()
        return self.run_code()

    def _execute(self, code):
        names = {"__name__": "recipe"}
        exec(compile(code, f"{self.page}#{self.anchor}", "exec"), names)
        return SimpleNamespace(**names)


def _code_in(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.S))


def _recipes_in(path):
    sections = re.split(r"^## ", path.read_text("utf-8"), flags=re.M)[1:]
    return [Recipe(path.name, *section.split("\n", 1)) for section in sections]


RECIPES = [one for path in sorted(ROOT.glob("docs/recipes*.md")) for one in _recipes_in(path)]
FRAMEWORKS_PAGE = "recipes-frameworks.md"


@pytest.fixture
def recipe(request, tmp_path, monkeypatch):
    """The recipe that the test is named after, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    (found,) = (one for one in RECIPES if one.test_name == request.node.name)
    return found


def unchecked(recipes, tests):
    return [one.heading for one in recipes if one.test_name not in tests]


def rows_among(found, stored, tolerance=1e-5):
    """The number of each found row among the stored ones. Both are lists of fields."""
    assert [one.shape[1:] for one in found] == [np.shape(one)[1:] for one in stored]
    found, stored = (
        torch.from_numpy(
            np.hstack([np.reshape(one, (len(one), -1)) for one in fields]).astype("f8")
        )
        for fields in (found, stored)
    )
    rows = torch.cdist(found, stored).argmin(1)
    np.testing.assert_allclose(found, stored[rows], rtol=1e-5, atol=tolerance)
    return rows.numpy()


def run_with_a_stop(recipe, saves):
    """Interrupt the recipe when it has saved so many checkpoints, and run it again."""
    save, left = torch.save, iter(range(saves))

    def save_or_stop(*arguments, **options):
        if next(left, None) is None:
            raise InterruptedError
        save(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(torch, "save", save_or_stop)
        recipe.run()
    return recipe.run_code(seed=1)  # so that only the checkpoint can give the same order


@contextlib.contextmanager
def inputs_of_linear_layers():
    """Yields a dict from whether gradients were on to the batches that such layers got."""
    seen = {True: [], False: []}

    def note(module, inputs):
        if isinstance(module, torch.nn.Linear):
            seen[torch.is_grad_enabled()].append(inputs[0].detach().cpu().numpy())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield seen
