"""The TrainingArguments that a planned model cannot honour."""

import os
from typing import Any

from shardplan.errors import InvalidArgumentError

_CUT_BY_PLAN = "the plan decides how the model is cut"
_KEEPS_DTYPES = "the parameters keep their dtypes; use bf16=True"
# Why each must be left off.
_REFUSED = {
    **dict.fromkeys(("fsdp", "deepspeed", "parallelism_config"), _CUT_BY_PLAN),
    **dict.fromkeys(("bf16_full_eval", "fp16_full_eval"), _KEEPS_DTYPES),
    "fp16": "use bf16=True",
    "auto_find_batch_size": "a rank that runs out of memory leaves the others waiting",
    "enable_jit_checkpoint": "a signal may reach the ranks at different steps",
    "save_on_each_node": "one rank writes, to a folder that all must be able to read",
    "torch_compile": "pass a model on which you have called compile()",
    "use_liger_kernel": "its kernels have no rules",
    "debug": "a planned model calls no submodule, so there is nothing to watch",
}
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")


def check_arguments(args: Any) -> None:
    def refuse(field: str, value: object, why: str) -> None:
        raise InvalidArgumentError(f"args.{field}: got {value!r}, which is not supported: {why}")

    for field, why in _REFUSED.items():
        if value := getattr(args, field, None):
            refuse(field, value, why)
    for field in ("fsdp", "deepspeed"):  # As `accelerate launch` switches them on.
        if os.environ.get(f"ACCELERATE_USE_{field.upper()}", "").lower() == "true":
            refuse(field, "accelerate's config", _CUT_BY_PLAN)
    if (name := getattr(args.optim, "value", args.optim)) not in _OPTIMIZERS:
        refuse("optim", name, f"those that work on shards are {', '.join(_OPTIMIZERS)}")
    if args.n_gpu > 1:
        refuse("n_gpu", args.n_gpu, "start one process for each GPU, as torchrun does")
    if int(os.environ.get("WORLD_SIZE", 1)) > args.world_size:
        refuse("use_cpu", args.use_cpu, "without it, each process on a CPU would train alone")
    if args.world_size > 1 and not args.average_tokens_across_devices:
        refuse("average_tokens_across_devices", False, "the loss is that of all ranks' rows")
    if args.world_size > 1 and not args.accelerator_config.even_batches:
        refuse("accelerator_config.even_batches", False, "every rank needs rows in every step")
