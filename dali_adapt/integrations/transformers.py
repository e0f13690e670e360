"""Hugging Face's Trainer on a DaliLoader."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import torch
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler

from ..errors import MissingExtraError
from ..loader import DaliLoader
from ..rows.nested import is_text
from ..sources.wrappers import ordinary_parts

try:
    import accelerate  # noqa: F401
    import transformers
except ImportError as error:
    raise MissingExtraError("This needs Transformers: install dali-adapt[transformers]") from error

from .accelerate import sharded
from .prepared import PreparedLoader

__all__ = ["Trainer"]

_STATE_NAME = "dali_loader"
_ORDER_OPTIONS = ("shuffle", "sampler", "batch_sampler")


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """``transformers.Trainer``, which trains, evaluates and predicts through a DaliLoader.

    The batch sizes, the seed, the ``dataloader_*`` settings and the ``data_collator`` are taken
    from the Trainer's own arguments. A checkpoint holds the loader's position.

    Args:
        loader_options: More arguments for each DaliLoader, such as ``transform`` or ``cache``.
            ``shuffle``, ``sampler`` and ``batch_sampler`` apply to training only.

    Raises:
        ValueError: If ``loader_options`` has a ``batch_size``, which TrainingArguments sets.

    Example:
        >>> options = {"transform": {"input_ids": T.Pad()}}
        >>> Trainer(model, arguments, train_dataset=source, loader_options=options).train()
    """

    def __init__(
        self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._loader_options = dict(loader_options or {})
        if "batch_size" in self._loader_options:
            raise ValueError(
                "loader_options cannot have a batch_size, since the Trainer counts its steps by "
                "its own. Set per_device_train_batch_size and per_device_eval_batch_size."
            )
        self._train_loader: PreparedLoader | None = None
        self._is_restored = False
        self._eval_loaders: dict[str | None, tuple[Any, PreparedLoader]] = {}
        super().__init__(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset. Pass one to the Trainer.")
        order = {k: v for k, v in self._loader_options.items() if k in _ORDER_OPTIONS}
        options = {"batch_size": self._train_batch_size, **(order or self._training_order())}
        if options.get("batch_sampler") is not None:
            options.update(batch_size=1, drop_last=False)
        return self._loader(self.train_dataset, options)

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        # This is the loader that training uses, whoever else calls or overrides the method above.
        self._train_loader = dataloader if isinstance(dataloader, PreparedLoader) else None
        self._is_restored = False
        return super().set_initial_training_values(args, dataloader, *rest)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """The loaders of the Trainer's own datasets are kept, and with them their caches."""
        name = eval_dataset if isinstance(eval_dataset, str) else None
        own: Any = self.eval_dataset
        own = own if name is None else own[name]
        if name is None and eval_dataset is not None and eval_dataset is not own:
            return self.get_test_dataloader(eval_dataset)
        if own is None:
            raise ValueError("Evaluation needs an eval_dataset. Pass one to the Trainer.")
        if name not in self._eval_loaders or self._eval_loaders[name][0] is not own:
            self._eval_loaders[name] = own, self.get_test_dataloader(own)
        return self._eval_loaders[name][1]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        options = {"batch_size": self.args.eval_batch_size}
        return self._loader(test_dataset, {**options, "cache_key": self._eval_key(test_dataset)})

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not self._is_restored:
            return super().get_resumed_dataloader(dataloader, num_batches)
        # Over a stream with no length, the Trainer takes all steps so far for those of epoch 0.
        dataloader._epoch_offset = None
        return dataloader

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._train_loader is not None:
            self._train_loader._save(output_dir, _STATE_NAME, self.args.process_index)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and self._train_loader is not None and not self.args.ignore_data_skip:
            rank = self.args.process_index
            self._is_restored = self._train_loader._load(checkpoint, _STATE_NAME, rank)

    def _eval_key(self, dataset: Any) -> str | None:
        """A key holds one dataset, and only the Trainer's own are the same in the next run."""
        key, own = self._loader_options.get("cache_key"), self.eval_dataset
        for name, one in own.items() if isinstance(own, dict) else [(None, own)]:
            if key is not None and one is dataset:
                return f"{key}.eval" + ("" if name is None else f".{quote(str(name), safe='')}")
        return None

    def _training_order(self) -> dict[str, Any]:
        """The Trainer's sampler, or the loader's own order where that does the same."""
        if isinstance(self.train_dataset, IterableDataset):
            return {}
        sampler = self._get_train_sampler(self.train_dataset)
        if sampler is None or type(sampler) is SequentialSampler:
            return {}
        is_plain = type(sampler) is RandomSampler and not sampler.replacement
        if is_plain and len(sampler) == len(self.train_dataset):
            return {"shuffle": True}
        by_batches = self.args.train_sampling_strategy == "batch_rebalance"
        return {"batch_sampler" if by_batches else "sampler": sampler}

    def _loader(self, dataset: Any, batching: dict[str, Any]) -> PreparedLoader:
        args = self.args
        if isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ())):
            dataset = self._remove_unused_columns(dataset)  # or they would be decoded
        options: dict[str, Any] = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "drop_last": args.dataloader_drop_last and not isinstance(dataset, IterableDataset),
            "num_workers": args.dataloader_num_workers,
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
        }
        # A source's batches are what the default collator makes, but for the names of labels.
        if self.data_collator is not transformers.default_data_collator or ordinary_parts(dataset):
            options["collate_fn"] = self._get_collator_with_removed_columns(self.data_collator)
        options.update({k: v for k, v in self._loader_options.items() if k not in _ORDER_OPTIONS})
        loader = sharded(self.accelerator, DaliLoader(dataset, **{**options, **batching}))
        return PreparedLoader(loader, None if options.get("collate_fn") else self._as_inputs)

    def _as_inputs(self, batch: Any) -> dict[str, Any]:
        """As the default collator leaves a batch."""
        if not isinstance(batch, Mapping):
            raise TypeError(
                "The Trainer needs batches that are dicts of the model's arguments. Give the "
                'source its fields as a dict, such as {"input_ids": "tokens", "labels": "y"}.'
            )
        (batch,) = self._get_collator_with_removed_columns(list)([batch])
        inputs = {name: value for name, value in batch.items() if not is_text(value)}
        for name in ("label_ids", "label"):
            if isinstance(labels := inputs.get(name), torch.Tensor):
                del inputs[name]
                inputs["labels"] = labels.float() if labels.is_floating_point() else labels.long()
        return inputs
