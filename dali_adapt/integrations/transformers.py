"""Hugging Face's Trainer on a DaliLoader."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any, cast
from urllib.parse import quote

import torch
from torch.utils.data import Dataset, IterableDataset, RandomSampler, SequentialSampler

from ..errors import MissingExtraError
from ..loader import DaliLoader
from ..loader.arguments import Indexable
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
    """A `transformers.Trainer` that trains, evaluates and predicts through a `DaliLoader`.

    The batch sizes, the seed, the sampling strategy, `dataloader_drop_last` and the workers'
    settings come from `TrainingArguments`. A checkpoint holds the loader's position.

    Give a source its fields as a dict whose keys are the names of the model's arguments. With the
    default collator, a source is read many rows at a time. Any other `data_collator` gets a list
    of samples before `transform` runs, which costs Python time per row.

    Args:
        *args: The positional arguments of `transformers.Trainer`.
        loader_options: More arguments for each `DaliLoader`, such as `transform` or `cache`.
            `shuffle`, `sampler` and `batch_sampler` apply to training only, and the others also to
            evaluation and prediction. A `cache_key` names the cache of the training set; that of
            `eval_dataset` is `KEY.eval`, or `KEY.eval.NAME` for each dataset of a dict.
            `{"collate_fn": None}` leaves the collator out.
        **kwargs: The keyword arguments of `transformers.Trainer`.

    Raises:
        ValueError: If `loader_options` has a `batch_size`. Set that in `TrainingArguments`.

    Examples:
        >>> import transformers
        >>> from dali_adapt import ArraySource
        >>> from dali_adapt import transforms as T
        >>> from dali_adapt.integrations.transformers import Trainer
        >>> source = ArraySource({"input_ids": [[5, 6, 7], [8, 9]] * 8, "labels": [0, 1] * 8})
        >>> config = transformers.BertConfig(
        ...     vocab_size=10, hidden_size=12, intermediate_size=8, num_hidden_layers=1
        ... )
        >>> trainer = Trainer(
        ...     transformers.BertForSequenceClassification(config),
        ...     transformers.TrainingArguments("run", max_steps=2, use_cpu=True, report_to="none"),
        ...     train_dataset=source,
        ...     loader_options={"transform": {"input_ids": T.Pad()}},
        ... )
        >>> trainer.train().global_step  # doctest: +ELLIPSIS
        {'train_runtime': ...}
        2
    """

    def __init__(
        self, *args: object, loader_options: Mapping[str, Any] | None = None, **kwargs: object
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

    def get_train_dataloader(self) -> PreparedLoader:
        """Return a new loader for `train_dataset`.

        Raises:
            ValueError: If the Trainer has no `train_dataset`.
        """
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset. Pass one to the Trainer.")
        order = {k: v for k, v in self._loader_options.items() if k in _ORDER_OPTIONS}
        options = {"batch_size": self._train_batch_size, **(order or self._training_order())}
        if options.get("batch_sampler") is not None:
            options.update(batch_size=1, drop_last=False)
        return self._loader(self.train_dataset, options)

    def set_initial_training_values(
        self, args: transformers.TrainingArguments, dataloader: Iterable[Any], *rest: object
    ) -> tuple[Any, ...]:
        """Note which loader training uses, and count the steps. The Trainer calls this method.

        Args:
            args: The Trainer's `TrainingArguments`.
            dataloader: The training loader, whose position checkpoints are to hold.
            *rest: Any further arguments of the method in `transformers.Trainer`.

        Returns:
            What the method of `transformers.Trainer` returns.
        """
        # This is the loader that training uses, whoever else calls or overrides the method above.
        self._train_loader = dataloader if isinstance(dataloader, PreparedLoader) else None
        self._is_restored = False
        values: tuple[Any, ...] = super().set_initial_training_values(args, dataloader, *rest)
        return values

    def get_eval_dataloader(
        self, eval_dataset: str | Dataset[Any] | Indexable | None = None
    ) -> PreparedLoader:
        """Return a loader for evaluation.

        The loaders of the Trainer's own datasets are kept between calls, and so are their caches.

        Args:
            eval_dataset: A dataset, or a key of the Trainer's `eval_dataset` if that is a dict.
                None is the Trainer's `eval_dataset`.

        Raises:
            ValueError: If there is no dataset to evaluate.
        """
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

    def get_test_dataloader(self, test_dataset: Dataset[Any] | Indexable) -> PreparedLoader:
        """Return a new loader for prediction or evaluation.

        To augment only in training, override this method to return
        `prepare(self.accelerator, DaliLoader(...))` with other transforms.

        Args:
            test_dataset: A source or any other Dataset.
        """
        options = {"batch_size": self.args.eval_batch_size}
        return self._loader(test_dataset, {**options, "cache_key": self._eval_key(test_dataset)})

    def get_resumed_dataloader(self, dataloader: Iterable[Any], num_batches: int) -> Iterable[Any]:
        """Return the loader for the rest of a resumed epoch. The Trainer calls this method.

        Args:
            dataloader: The training loader.
            num_batches: The number of batches to skip, unless the checkpoint has restored the
                loader's position already.
        """
        if not self._is_restored:
            skipping: Iterable[Any] = super().get_resumed_dataloader(dataloader, num_batches)
            return skipping
        # Over a stream with no length, the Trainer takes all steps so far for those of epoch 0.
        cast(PreparedLoader, dataloader)._epoch_offset = None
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
