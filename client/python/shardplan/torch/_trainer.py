"""Hugging Face's Trainer on a planned model. Only this module needs transformers to be imported."""

import contextlib
import copy
import dataclasses
import inspect
import os
import random
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from accelerate.utils import recursively_apply
from packaging.version import Version
from torch import nn
from torch._C._distributed_c10d import HashStore
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _pytree as pytree
from transformers import trainer as base

from shardplan import _checks
from shardplan._mesh_search import as_mesh
from shardplan.client import Client
from shardplan.errors import InvalidArgumentError
from shardplan.torch._meshes import make_device_mesh
from shardplan.torch._model_plan import ModelPlan
from shardplan.torch._parallelize import parallelize
from shardplan.torch._planning import MeshLike, plan
from shardplan.torch._rewriting.results import NotKept
from shardplan.torch._runtime.agreement import agree_on
from shardplan.torch._runtime.checkpoint import Source, read_shards
from shardplan.torch._runtime.dtensors import as_dtensor
from shardplan.torch._runtime.forward import PlannedForward
from shardplan.torch._runtime.hugging_face.arguments import check_arguments
from shardplan.torch._runtime.hugging_face.saving import gathered_by, write_whole
from shardplan.torch._runtime.initialize import Init
from shardplan.torch._runtime.state import state_refs
from shardplan.torch._runtime.supply import Supply
from shardplan.torch._sharding import Sharding, own_copy, shard_of
from shardplan.torch._stages import stored_shardings
from shardplan.torch._tracing.compiled import uncompiled

_IGNORED = -100
_CLASSIFIERS = re.compile(r"transformers\..*(LM|LMHeadModel|Generation|Classification|Choice)")


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Plans and parallelizes its model from its first batch, unless that has been done.

    Every process must make one and call its methods. Its checkpoints are those of one process,
    so they load on any mesh, or on none. The arguments that are not listed are the base class's.

    Args:
        client: The connection to the server. Keep it open, since each new shape is planned too.
        mesh: A DeviceMesh of all processes, a shape, or sizes by name. By default it has one dim.
        plan_options: Further arguments of `plan`, such as `pins` or `cluster`.
        checkpoint: As for `parallelize`, with which the model may be on the meta device.
        init: Likewise.

    Raises:
        InvalidArgumentError: It names a training argument that cannot be honoured.
    """

    optimizer: Any

    def __init__(
        self,
        *args: Any,
        client: Client | None = None,
        mesh: MeshLike | None = None,
        plan_options: Mapping[str, Any] | None = None,
        checkpoint: Source | None = None,
        init: Init | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        # Only the first rank has made it, and the others may be quicker to look for a checkpoint.
        os.makedirs(self.args.output_dir or ".", exist_ok=True)
        self._client, self._mesh, self._plan_options = client, mesh, dict(plan_options or {})
        self._sources: dict[str, Any] = {"checkpoint": checkpoint, "init": init}
        if self._supply is None:
            _checks.instance("client", client, Client)
        else:
            given = {"client": client, "mesh": mesh, "plan_options": plan_options} | self._sources
            for field in (field for field, value in given.items() if value is not None):
                raise InvalidArgumentError(f"{field}: has no use, as the model is parallelized")
            if not self._supply.plan.settings.per_rank:
                raise InvalidArgumentError('model: must be planned with batch="per_rank"')
            self._check_covers(self._supply.grid.device_mesh)
        if type(self).compute_loss is not Trainer.compute_loss and self.args.world_size > 1:
            _warn_if_scaled(type(self).compute_loss)
        # Unreduced gradients take memory that the plan has not counted.
        self.accelerator.no_sync = lambda model: contextlib.nullcontext()

    def create_accelerator_and_postprocess(self) -> None:
        if Version(transformers.__version__).release < (5, 27):  # Those save on one rank alone.
            raise _checks.mismatch("transformers", transformers.__version__, "5.27 or later")
        check_arguments(self.args)
        super().create_accelerator_and_postprocess()

    # Planning

    @property
    def plan(self) -> ModelPlan | None:
        """None until training or evaluation has begun."""
        return self._supply.plan if self._supply else None

    @property
    def _supply(self) -> Supply | None:
        forward = vars(uncompiled(self.model)).get("forward")
        return forward.supply if isinstance(forward, PlannedForward) else None

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only its shards go there."""

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._parallelized()
        return super()._prepare_for_training(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._parallelized(dataloader)
        # It counts a batch's loss this many times for each rank, even if the batch is split.
        parts = self.args.world_size if self.accelerator.split_batches else 1
        rows = self.args.per_device_eval_batch_size // parts
        with mock.patch.object(self.args, "per_device_eval_batch_size", rows):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def _parallelized(self, evaluated: Any = None) -> Supply:
        """It is planned for training if there is anything to train on."""
        model = self.model
        if self._supply is None:
            training = evaluated is None or self.train_dataset is not None
            with _same_draws_afterwards():
                self._plan(training, self.get_train_dataloader() if training else evaluated)
        if not vars(model).get("_is_accelerate_prepared"):
            model._is_accelerate_prepared = True  # Or it would be moved, and wrapped in DDP.
            if self.accelerator.native_amp:
                autocast = _Autocast(self.args.device.type)
                model.register_forward_pre_hook(autocast.enter, prepend=True)
                model.register_forward_hook(autocast.leave, always_call=True)
        assert self._supply is not None
        return self._supply

    def _plan(self, training: bool, loader: Any) -> None:
        model, mesh = self.model, self._device_mesh()
        batch = next(iter(loader), None)
        getattr(loader, "end", lambda: None)()  # Or accelerate would take it to be still in use.
        if batch is None:
            raise InvalidArgumentError(f"{'train' if training else 'eval'}_dataset: has no batch")
        if training:
            count = self._get_num_items_in_batch([batch], self.args.device)
            batch = self._prepare_inputs(batch)
            call = _call_by(
                lambda: self.compute_loss(model, batch, num_items_in_batch=count), model
            )
        else:
            call = _call_by(lambda: self.prediction_step(model, batch, False), model)
        assert self._client is not None
        options = {"training": training, "batch": "per_rank"} | self._plan_options
        before = dict(model.named_parameters())
        with self.accelerator.autocast():
            planned = plan(self._client, model, *call, mesh=mesh, **options)  # type: ignore[arg-type]
            parallelize(model, planned, mesh, **self._sources)
        if self.optimizer is not None:  # The user's, made of the parameters that have just gone.
            after = {before[name]: x for name, x in model.named_parameters()}
            if self.optimizer.state:
                raise InvalidArgumentError(
                    "optimizers: has state for the whole parameters; pass optimizer_cls_and_kwargs"
                )
            for group in self.optimizer.param_groups:
                group["params"] = [after.get(x, x) for x in group["params"]]

    def _device_mesh(self) -> DeviceMesh:
        device_type, mesh = self.args.device.type, self._mesh
        if not dist.is_initialized():  # A process on its own.
            backend = dist.get_default_backend_for_device(device_type)
            dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
        if not isinstance(mesh, DeviceMesh):
            shape = as_mesh(self.args.world_size if mesh is None else mesh)
            self._mesh = mesh = make_device_mesh(shape, device_type)
        self._check_covers(mesh)
        return mesh

    def _check_covers(self, mesh: DeviceMesh) -> None:
        got, expected = (
            (mesh.size(), mesh.device_type),
            (self.args.world_size, self.args.device.type),
        )
        if got != expected:
            raise InvalidArgumentError(
                "mesh: has {} ranks on {}, but the Trainer runs {} on {}".format(*got, *expected)
            )

    # A step

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The model's loss is that of all ranks' rows, and not one rank's share to scale up."""
        if not self._uses_own_loss:
            return super().compute_loss(model, inputs, *args, **kwargs)
        with mock.patch.object(self.args, "average_tokens_across_devices", False):
            return super().compute_loss(model, inputs, *args, **kwargs)

    @property
    def _uses_own_loss(self) -> bool:
        return self.compute_loss_func is None and self.label_smoother is None

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        return super().get_batch_samples(map(self._without_filler, epoch_iterator), *args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A result that a rank cannot have, as a router's logits, keeps its place but is empty."""
        inputs = self._without_filler(inputs)
        loss, results, labels = super().prediction_step(model, inputs, *args, **kwargs)
        empty = torch.empty(0, device=self.args.device)
        return loss, pytree.tree_map_only(NotKept, lambda _: empty, results), labels

    def _without_filler(self, batch: Any) -> Any:
        """Accelerate fills a short last batch with repeated rows, which should not count twice."""
        state = self.accelerator.gradient_state
        labels: Any = batch.get("labels") if isinstance(batch, Mapping) else None
        if not (
            state.end_of_dataloader and torch.is_tensor(labels) and self._skips_ignored(labels)
        ):
            return batch
        loader, ranks = state.active_dataloader, self.args.world_size
        real = _rows_of_last_batch(loader) if ranks > 1 else 0
        if real <= 0 or len(labels) * ranks != loader.total_batch_size:  # A collator made others.
            return batch
        batch, labels = copy.copy(batch), labels.clone()
        labels[max(real - self.args.process_index * len(labels), 0) :] = _IGNORED
        batch["labels"] = labels
        return batch

    def _skips_ignored(self, labels: torch.Tensor) -> bool:
        """Only the cross-entropy of one of transformers' own heads is known to."""
        model = base.unwrap_peft_model(uncompiled(self.model))
        return (
            self._uses_own_loss
            and type(self).compute_loss is Trainer.compute_loss
            and _CLASSIFIERS.fullmatch(f"{type(model).__module__}.{type(model).__name__}")
            is not None
            and getattr(model.config, "problem_type", None) in (None, "single_label_classification")
            and model.config.num_labels > 1
            and not labels.is_floating_point()
        )

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """With one process's groups. A group for each stage would tie a checkpoint to its mesh."""
        with mock.patch.object(base, "has_mixed_dtensor", lambda tensors: False):
            return super().create_optimizer(*args, **kwargs)

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """Those of a pipeline's stages act as if they were on one mesh."""
        return False

    # Checkpoints

    def _save(self, *args: Any, **kwargs: Any) -> None:
        save = super()._save
        if self._supply is None:
            save(*args, **kwargs)
        else:
            agree_on(self._supply.grid, "save_model")
            writes = self.args.should_save
            write_whole(self._supply.grid, self.model, writes, lambda: save(*args, **kwargs))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self.accelerator.wait_for_everyone()  # Any rank may read it next.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        state = gathered_by(self.args.should_save, self.optimizer.state_dict())
        with self._parallelized().grid.together():
            if self.args.should_save:
                torch.save(state, Path(output_dir, base.OPTIMIZER_NAME))
                torch.save(self.lr_scheduler.state_dict(), Path(output_dir, base.SCHEDULER_NAME))

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: object = None) -> None:
        grid, shardings = self._parallelized().grid, self._shardings()
        inner = uncompiled(self.model)
        refs = state_refs(inner)
        given = grid, inner, refs, shardings, resume_from_checkpoint
        with torch.no_grad():
            for name, shard in read_shards(*given, real=refs, has_init=True).items():
                refs[name].get().copy_(as_dtensor(grid, shardings[name], shard))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        grid, shardings = self._parallelized().grid, self._shardings()
        path = Path(checkpoint, base.OPTIMIZER_NAME)
        grid.check_agreement(f"view of whether {path} exists", path.exists())
        if not path.exists():  # As after `save_only_model`.
            return
        named = {x: shardings[name] for name, x in uncompiled(self.model).named_parameters()}
        placed = [named.get(x) for group in self.optimizer.param_groups for x in group["params"]]

        def own_part(sharding: Sharding | None, key: str, whole: Any) -> Any:
            if not torch.is_tensor(whole):
                return whole
            if sharding is None or key == "step" or (sharding.shape and not whole.ndim):
                return whole.clone()
            if whole.shape != sharding.shape:  # Such as Adafactor's factors.
                shape, cuts = tuple(whole.shape), ((),) * whole.ndim
                sharding = dataclasses.replace(sharding, shape=shape, cuts=cuts)
            shard = shard_of(whole, sharding.block(grid.coordinate))
            shard = own_copy(shard) if sharding.is_held(grid.coordinate) else shard.new_empty(0)
            return as_dtensor(grid, sharding, shard.to(grid.device))

        with grid.together():
            saved = torch.load(path, "cpu", weights_only=True, mmap=True)
            schedule = torch.load(Path(checkpoint, base.SCHEDULER_NAME), weights_only=True)
            if (count := sum(len(x["params"]) for x in saved["param_groups"])) != len(placed):
                raise InvalidArgumentError(
                    f"resume_from_checkpoint: trained {count} parameters, expected {len(placed)}"
                )
        for index, state in saved["state"].items():
            state.update({key: own_part(placed[index], key, x) for key, x in state.items()})
        self.optimizer.load_state_dict(saved)
        self.lr_scheduler.load_state_dict(schedule)

    def _shardings(self) -> Mapping[str, Sharding]:
        planned = self._parallelized().plan
        return stored_shardings(planned, planned.stored_dtypes)


class _Autocast:
    """Hooks that do what accelerate does by replacing `forward`, which has been replaced."""

    def __init__(self, device_type: str) -> None:
        self._autocast = torch.autocast(device_type, torch.bfloat16)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(self, model: nn.Module, args: object) -> None:
        self._autocast.__enter__()  # type: ignore[no-untyped-call]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(self, model: nn.Module, args: object, result: object) -> Any:
        self._autocast.__exit__(None, None, None)
        # Its own conversion would ask for the dtype of a result that was not kept.
        return recursively_apply(lambda x: x.float() if x.dtype == torch.bfloat16 else x, result)


class _Called(Exception):
    pass


def _call_by(step: Callable[[], object], model: nn.Module) -> tuple[Any, ...]:
    """The arguments with which a step calls the model. A subclass may have changed them."""

    def stop(model: nn.Module, args: object, kwargs: object) -> None:
        raise _Called(args, kwargs)

    with model.register_forward_pre_hook(stop, with_kwargs=True, prepend=True):
        try:
            step()
        except _Called as call:
            return call.args
    raise InvalidArgumentError("compute_loss: does not call the model; only that can be planned")


@contextlib.contextmanager
def _same_draws_afterwards() -> Iterator[None]:
    """A look at the first batch must not change what is shuffled or masked later."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _rows_of_last_batch(loader: Any) -> int:
    """0 if it is full or nothing tells. Accelerate counts the dataset, and not the sampler."""
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return int(loader.remainder)
    batches = loader.batch_sampler
    while hasattr(batches, "batch_sampler"):
        batches = batches.batch_sampler
    sampler = getattr(batches, "sampler", None)
    is_known = isinstance(sampler, Sized) and not batches.drop_last
    return int(len(sampler) % loader.total_batch_size) if is_known and sampler else 0


def _warn_if_scaled(compute_loss: Callable[..., Any]) -> None:
    """That is right for a loss that is made of one rank's logits, so it cannot be refused."""
    if not {"num_processes", "world_size"}.isdisjoint(
        inspect.unwrap(compute_loss).__code__.co_names
    ):
        warnings.warn(
            "compute_loss: uses the number of ranks. The model's own loss is that of all ranks' "
            "rows already, so do not multiply it by that",
            stacklevel=3,
        )
