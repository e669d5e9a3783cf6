"""A tiny model and a batch that it can train on, for each model type of transformers."""

import inspect
import re
import traceback

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.client.bridge.architectures import batches
from tests.client.bridge.architectures.configs import tiny_config

# A type that is in several is taken as the last, in which it runs most of its code.
_TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "sequence-to-sequence": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
TASK_OF = {name: task for task, names in _TASKS.items() for name in names}

_MOST_PARAMETERS = 30_000_000
_PLACEHOLDERS = (4, 16, 1, 17, 2, 3, *range(5, 16), *range(18, 66), 145)
_WRONG_COUNT = re.compile(r"tokens.*features|features.*tokens|placeholder|image tokens", re.I)


def tiny_model(model_type):
    """Every process builds the same one."""
    kind = getattr(transformers, _TASKS[TASK_OF[model_type]][model_type])
    config = tiny_config(kind.config_class)
    if TASK_OF[model_type] == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    with torch.device("meta"):
        sizes = {name: x.numel() for name, x in kind(config).named_parameters()}
    if sum(sizes.values()) > _MOST_PARAMETERS:
        raise ValueError(f"{max(sizes, key=sizes.get)} stays too large")
    torch.manual_seed(0)
    model = kind(config).float().train()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():  # A gate of zero would hide all that is behind it.
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def working_batch(model_type, model):
    """Only a processor knows an image's layout and number of tokens, so both are tried out."""
    torch.manual_seed(1)
    accepted = inspect.signature(model.forward).parameters
    if TASK_OF[model_type] != "image-text" or not any(
        re.match("pixel_v|flat", x) for x in accepted
    ):
        return _amended(model_type, batches.text_batch(model))
    has_placeholders = "image_embeds_position_mask" in accepted or batches.image_token(model.config)
    errors = []
    for image in batches.images(model):
        for count in _PLACEHOLDERS if has_placeholders else (0,):
            batch = _amended(model_type, batches.text_batch(model, count) | image)
            try:
                with torch.no_grad():
                    model(**batch)
                return batch
            except Exception as error:
                errors.append(error)
                if not _WRONG_COUNT.search(str(error)):
                    break
    raise max(errors, key=lambda error: len(traceback.extract_tb(error.__traceback__)))


def _amended(model_type, batch):
    batch = batch | batches.SPECIAL.get(model_type, dict)()
    return {name: x for name, x in batch.items() if x is not None}
