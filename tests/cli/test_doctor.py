import re

import pytest
import torch

from dali_adapt import transforms as T
from dali_adapt.cli import doctor
from dali_adapt.cli.doctor_checks import CHECKS, Setting
from dali_adapt.transforms import geometry

from ..helpers import require
from .command import run


def test_it_gives_the_facts_and_checks_every_transform_on_both_backends():
    dali = require("nvidia.dali")
    done = run("doctor", FORCE_COLOR="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "\x1b" not in done.stdout and dali.__version__ in done.stdout
    assert re.search(rf"torch +{re.escape(torch.__version__.split('+')[0])}", done.stdout)
    for backend, lacks in (("torch", {"Dali"}), ("dali", set())):
        section = done.stdout.split(f"{backend} backend on cpu\n")[1].split("\n\n")[0]
        passed = re.findall(r"\w+", " ".join(re.findall(r"ok +(.*)", section)))
        assert set(T.__all__).difference(passed) == lacks


@pytest.mark.parametrize("check", CHECKS)
def test_the_graphs_that_serve_a_gpu_pass_in_cpu_mode(check, on_device):
    require("nvidia.dali")
    CHECKS[check](Setting("dali", "cpu"))


def test_wrong_values_fail_their_checks_and_no_others(monkeypatch, capsys):
    bilinear = geometry._bilinear
    monkeypatch.setattr(geometry, "_bilinear", lambda *given: bilinear(*given).roll(1, -1))
    monkeypatch.setattr(doctor, "settings", lambda: [Setting("torch", "cpu")])
    assert doctor.examine() == 3
    failed = re.findall(r"FAILED +(.*): AssertionError: values are off", capsys.readouterr().out)
    assert failed == ["Resize", "RandomResizedCrop", "DecodeImage, of PNG"]


@pytest.mark.parametrize(
    ("driver", "builds", "advice"),
    [
        (None, [12], "CPU mode"),
        (11, [12], "too old"),
        (12, [], "install dali-adapt[dali]"),
        (14, [], "install dali-adapt[dali-cu13]"),
        (12, [13], "too new for the driver: uninstall it, and install dali-adapt[dali]"),
        (13, [12], "matches"),
        (13, [12, 13], "two builds"),
    ],
)
def test_it_names_the_dali_build_that_matches(driver, builds, advice):
    assert advice in doctor.dali_advice(driver, builds)


@pytest.mark.filterwarnings("ignore::dali_adapt.LoaderWarning")
def test_a_fallback_from_dalis_decoder_is_no_pass(monkeypatch, capsys):
    def broken(*_):
        raise RuntimeError("nvImageCodec failure")

    require("nvidia.dali")
    monkeypatch.setattr("dali_adapt.backends.dali.images.run", broken)
    monkeypatch.setattr(doctor, "settings", lambda: [Setting("dali", "cpu")])
    monkeypatch.setattr(doctor, "CHECKS", {"JPEG": CHECKS["DecodeImage, of JPEG"]})
    assert doctor.examine() == 1 and "nvImageCodec failure" in capsys.readouterr().out
