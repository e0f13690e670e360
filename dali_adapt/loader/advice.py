"""The advice in ``loader.stats()``: why the loop waits, and what to change."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ..engines.settings import Settings
from ..runtime.meter import (
    AHEAD,
    BYTES_READ,
    BYTES_USED,
    CALLABLES,
    DATASET,
    DECODE,
    GATHER,
    IN_THE_LOOP,
    NETWORK,
    PLAN,
    READ,
    REQUESTS,
    RETRIES,
    TRANSFORM,
    UPLOAD,
    WAIT,
    Meter,
    StepsOfField,
)
from ..sources.base import Source, SubclassReader
from ..transforms import CodePoints, Dali, DecodeImage, Labels, OneHot, Resize
from .slow_roads import cures

_NEGLIGIBLE_WAIT = 0.05
_WASTEFUL_READING = 2
_MANY_RETRIES = 0.05
_LONG_STALL = 3  # times the wait for any other batch
_DIAGNOSES = {
    CALLABLES: (
        "your callables, which run on the loop's own thread. Use dali_adapt.transforms in their "
        "place, or before them: those run ahead of the loop, and T.PerSample takes your own code."
    ),
    DATASET: (
        "the Dataset's __getitem__ and collating. Raise num_workers,{cache} or read the data "
        "through a source."
    ),
    "stream": (
        "the IterableDataset. Read the data through a source, or raise num_workers once it splits "
        "its rows between workers by get_worker_info()."
    ),
    "unbatched": "samples that are fetched one by one. Pass a batch_size or a batch_sampler.",
    GATHER: "gathering rows that are in memory already. Raise batch_size{device_cache}.",
    "collate_fn": (
        "your collate_fn and callables, which run on the loop's own thread. Leave collate_fn out, "
        "and pad or convert with dali_adapt.transforms: those run ahead of the loop."
    ),
    "sampler": (
        "the sampler, which runs on the loop's own thread. Have it yield whole batches, as a "
        "batch_sampler."
    ),
    PLAN: "the loader's own bookkeeping, since batches are small and quick. Raise batch_size.",
    "waste": (
        "{cause} chunks of which 1 part in {waste:.0f} is used. Raise memory_limit,{cache} or "
        "store fewer rows in a chunk."
    ),
    READ: (
        "reading from storage or the database. Raise num_workers to keep more reads in "
        "flight,{cache} or move the data to a faster disk."
    ),
    NETWORK: (
        "the network. Run nearer to the store,{cache} or raise memory_limit, which allows more and "
        "larger requests."
    ),
    "retries": (
        "the network, where {retried:.0%} of the requests had to be made again. The store may be "
        "limiting their rate: raise memory_limit, which makes them fewer,{cache} or spread the "
        "files over more prefixes."
    ),
    "own read": (
        "your Source's read(). Raise num_workers if it waits for storage or a network,{cache} or "
        "have it read all of its rows in one call."
    ),
    DECODE: (
        "decoding compressed chunks. Raise memory_limit until the data fits,{cache} use more "
        "cores, or compress with a quicker codec such as LZ4."
    ),
    "images": (
        "decoding images. Store them near the size that you train on, use more cores, or decode "
        "JPEG on a GPU with the DALI backend."
    ),
    UPLOAD: "the upload and the work on the device. Store a narrower type{device_cache}.",
}


def advice_for(meter: Meter, totals: Mapping[Any, float], settings: Settings, dataset: Any) -> str:
    """Judge by the time after the very first batch, which is what a long run is made of."""
    if meter.batches < 2:
        return "Iterate over the loader first: there is too little to go by."
    waited = meter.wait_seconds + meter.callable_seconds - meter.startup_seconds
    share = waited / (meter.last_seen - meter.origin - meter.startup_seconds)
    if share < _NEGLIGIBLE_WAIT:
        return (
            f"The model is the limit: once started, the loop waits for {share:.1%} of its time, so "
            "no change to the loader can help."
        )
    stages = (*AHEAD, NETWORK, *IN_THE_LOOP)
    spent = {name: totals[name] - meter.totals_at_startup[name] for name in stages}
    opening = f"The loop waits for {share:.0%} of its time, mostly"
    usual = (waited - meter.stall_seconds) / max(1, meter.batches - meter.epochs)
    stalls = meter.stall_seconds > max(waited / 2, _LONG_STALL * usual * (meter.epochs - 1))
    if stalls and meter.batches > meter.epochs and (cure := _cure_for_stalls(settings, spent)):
        return f"{opening} at the start of each epoch. {cure}"
    cause = _slowest_stage(spent, waited, totals[WAIT] - meter.totals_at_startup[WAIT])
    if cause == NETWORK and (retried := totals[RETRIES] / max(1, totals[REQUESTS])) > _MANY_RETRIES:
        cure = _DIAGNOSES["retries"].format(retried=retried, cache=_cache_hint(settings))
        return f"{opening} for {cure}"
    waste = totals[BYTES_READ] / max(1, totals[BYTES_USED])
    cause = _for_this_dataset(cause, dataset, settings)
    by_steps = {
        key: total - meter.totals_at_startup[key]
        for key, total in totals.items()
        if isinstance(key, StepsOfField)
    }
    decoding = {key: by_steps.pop(key) for key in list(by_steps) if _has(key, DecodeImage)}
    if cause == TRANSFORM:
        return f"{opening} for {_slow_transforms(by_steps or decoding, settings)}"
    if cause == DECODE and sum(decoding.values()) > spent[DECODE] / 2:
        cause = "images"
    named = cures(dataset) if cause in (DATASET, "stream") else []
    return " ".join([f"{opening} for {_diagnosis(cause, waste, settings)}", *named])


def _slowest_stage(spent: Mapping[str, float], waited: float, stood_still: float) -> str:
    """``stood_still`` is how long the work on batches waited for other threads."""
    in_the_loop = max(IN_THE_LOOP, key=spent.__getitem__)
    if spent[in_the_loop] >= waited - sum(spent[name] for name in IN_THE_LOOP):
        return in_the_loop
    ahead = max(AHEAD, key=spent.__getitem__)
    # Many threads wait for the network at once, so their time says little. What counts is how long
    # the work on batches stood still for them.
    if spent[NETWORK] > spent[READ] + spent[DECODE] and (
        ahead in (READ, DECODE) or min(stood_still or math.inf, spent[NETWORK]) > spent[ahead]
    ):
        return NETWORK
    return ahead


def _for_this_dataset(stage: str, dataset: object, settings: Settings) -> str:
    """The stage, or a narrower diagnosis that the kind of dataset allows."""
    if stage == DATASET and isinstance(dataset, IterableDataset):
        return "stream"
    if not isinstance(dataset, Source):
        return stage
    if stage == DATASET and not settings.collates:
        return "unbatched"
    if stage == CALLABLES and settings.collate_fn:
        return "collate_fn"
    if stage == READ and isinstance(dataset._reader(), SubclassReader):
        return "own read"
    return stage


def _cure_for_stalls(settings: Settings, spent: Mapping[str, float]) -> str | None:
    if spent[DATASET] and settings.num_workers and not settings.persistent_workers:
        return "Pass persistent_workers=True, and the workers run on into the next epoch."
    if settings.user_sampler is not None:
        return "A sampler is not read ahead: use shuffle=True where that will do, or longer epochs."
    return None


def _diagnosis(cause: str, waste: float, settings: Settings) -> str:
    if cause == PLAN and settings.user_sampler is not None:
        cause = "sampler"
    if cause in (READ, DECODE, NETWORK) and waste > _WASTEFUL_READING:
        cause = "fetching" if cause == NETWORK else cause
        return _DIAGNOSES["waste"].format(cause=cause, waste=waste, cache=_cache_hint(settings))
    may_cache = _is_on_a_gpu(settings) and settings.cache != "device"
    device_cache = ', or try cache="device"' if may_cache else ""
    return _DIAGNOSES[cause].format(cache=_cache_hint(settings), device_cache=device_cache)


def _slow_transforms(seconds: Mapping[StepsOfField, float], settings: Settings) -> str:
    if not seconds:
        return "the transforms. Use more cores."
    slowest = max(seconds, key=seconds.__getitem__)
    public = (next(k for k in kind.__mro__ if k.__name__[0] != "_") for kind in slowest.kinds)
    names = " and ".join(dict.fromkeys(kind.__name__ for kind in public)) or "stacking the rows"
    return f"the transforms, above all {names} of {slowest.field}. {_cure_for(slowest, settings)}"


def _cure_for(steps: StepsOfField, settings: Settings) -> str:
    if steps.work == "encode":
        stored = "code points" if _has(steps, CodePoints) else "class numbers"
        cache = "" if settings.cache else ', or pass cache="host", which looks each text up once'
        return f"Store {stored} in place of the text{cache}."
    if steps.work == "function":
        return "If your function is mostly Python, give PerSample processes=. Else use more cores."
    if steps.work == "batches":
        return "Store a narrower type, or batch rows of like length with a batch_sampler."
    if _has(steps, OneHot):
        return "Leave OneHot out: torch's cross_entropy and Embedding take class numbers."
    if _has(steps, Labels):
        return "Store the class numbers, and leave Labels out."
    if _has(steps, Dali):
        return "Give its graph less to do, or use more cores."
    cores = (
        "more cores" if _is_on_a_gpu(settings) or steps.work == "ragged" else "a GPU or more cores"
    )
    if _has(steps, Resize):
        return f"Store the images near the size that you train on, or use {cores}."
    return f"Use {cores}, or store the data as you train on it."


def _has(steps: StepsOfField, kind: type) -> bool:
    return any(issubclass(one, kind) for one in steps.kinds)


def _is_on_a_gpu(settings: Settings) -> bool:
    return torch.cuda.is_available() if settings.device is None else settings.device.type == "cuda"


def _cache_hint(settings: Settings) -> str:
    return "" if settings.cache else ' try cache="host" or "disk",'
