import re
import subprocess
import sys
import zipfile

from .helpers import ROOT, require, run_python


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    require("hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "dali_adapt/py.typed" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    code = """
        import numpy as np
        import dali_adapt as d
        source, normalize = d.ArraySource(np.arange(2)), d.transforms.Normalize(1, 2)
        print(d.__file__, next(iter(d.DaliLoader(source, 2, transform=normalize))).tolist())
    """
    printed = run_python(code, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert printed.startswith(str(tmp_path / "site")) and "[-0.5, 0.0]" in printed


def test_the_oldest_versions_that_are_tested_are_the_lowest_that_are_admitted():
    def versions(text, sign):
        found = re.findall(rf"([\w-]+)(?:\[\w+\])?{sign}([\d.]+)", text)
        return {name: re.sub(r"(\.0)+$", "", version) for name, version in found}

    project = (ROOT / "pyproject.toml").read_text().split("dependencies = ", 1)[1]
    admitted = versions(project, ">=")
    assert admitted.pop("nvidia-dali-cuda130") == admitted["nvidia-dali-cuda120"]
    del admitted["accelerate"], admitted["transformers"]  # that run leaves the frameworks out
    assert admitted == versions((ROOT / "constraints-oldest.txt").read_text(), "==")
