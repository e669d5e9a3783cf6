"""Makes a batch for a tiny model of transformers, by the names of its arguments."""

import inspect

import torch

from tests.client.bridge.architectures.configs import MELS, ORDINARY_TOKENS, PATCH, SIDE

ROWS = 2
_TEXT, _GRID = 8, SIDE // PATCH
_IGNORED = -100


def _cameras():
    mask, actions = torch.ones(ROWS, 1, dtype=torch.bool), torch.randn(ROWS, 4, 32)
    drawn = {"noise": torch.randn_like(actions), "timestep": torch.rand(ROWS)}
    return drawn | {"pixel_attention_mask": mask, "actions": actions, "labels": None}


def _crops():
    return {
        "pixel_values": torch.randn(ROWS, _GRID**2, 3 * PATCH**2),
        "image_token_pooling": torch.arange(_GRID**2).view(4, 4).repeat(ROWS, 1),
        "image_grids": torch.tensor([[2, 1, 2, 1]] * ROWS),
        "image_num_crops": torch.ones(ROWS, dtype=torch.long),
    }


def _codebooks():
    tokens = _tokens(4 * _TEXT)
    labels = tokens.view(ROWS, _TEXT, 4)
    return {"input_ids": tokens.view(-1, _TEXT), "attention_mask": None, "labels": labels}


def _spoken():
    return {"input_features": torch.randn(ROWS, MELS, 8 * _TEXT)}


# What the names do not tell, by model type. None drops an argument.
SPECIAL = {
    "diffusion_gemma": lambda: {"decoder_input_ids": _tokens(_TEXT), "labels": None},
    "granite_docling": lambda: {"pixel_attention_mask": torch.ones(ROWS, 1, dtype=torch.bool)},
    "idefics": lambda: {"image_attention_mask": torch.ones(ROWS, _TEXT, 1, dtype=torch.long)},
    "llava": lambda: {"image_sizes": None},
    "mllama": lambda: {"cross_attention_mask": torch.ones(ROWS, _TEXT + 4, 1, 4, dtype=torch.long)},
    "molmo2": _crops,
    "molmo3": lambda: _crops() | {"image_position_ids": torch.randint(4, (ROWS, _GRID**2, 3))},
    "musicgen": _codebooks,
    "musicgen_melody": _codebooks,
    "pi0": lambda: _cameras() | {"state": torch.randn(ROWS, 32)},
    "pi05": _cameras,
    "voxtral_realtime": _spoken,
}


def text_batch(model, placeholders=0):
    """The last row is padded. Each has `placeholders` tokens for an image after its first."""
    accepted = inspect.signature(model.forward).parameters
    tokens = _tokens(_TEXT + placeholders)
    attended, is_image = torch.ones_like(tokens), torch.zeros_like(tokens)
    attended[-1, -2:], is_image[:, 1 : 1 + placeholders] = 0, 1
    if placeholders:
        tokens[is_image == 1] = image_token(model.config) or 5
        for place, edge in ((0, "start"), (1 + placeholders, "end")):
            if token := _field(model.config, f"image_{edge}_token_id", f"vision_{edge}_token_id"):
                tokens[:, place] = token
    labels = tokens.masked_fill(attended == is_image, _IGNORED)
    batch = {"input_ids": tokens, "attention_mask": attended, "labels": labels}
    if "decoder_input_ids" in accepted and model.config.is_encoder_decoder:
        batch |= {"decoder_input_ids": _tokens(_TEXT), "labels": _tokens(_TEXT)}
    if placeholders:
        marks = ("mm_token_type_ids", "token_type_ids", "image_embeds_position_mask")
        batch |= {name: is_image.clone() for name in marks if name in accepted}
    if "input_ids" not in accepted:
        del batch["input_ids"], batch["attention_mask"]
    return batch


def images(model):
    """Each way to pass one image for each row that the model's arguments allow."""
    accepted = inspect.signature(model.forward).parameters
    vision = getattr(model.config, "vision_config", None)
    frames = _field(vision, "temporal_patch_size", "patch_temporal") or 1
    patches, patch = _GRID**2, 3 * PATCH**2

    def each_row(*values):
        return torch.tensor([values] * ROWS)

    described = {
        "image_grid_thw": each_row(1, _GRID, _GRID),
        "image_grid_hw": each_row(_GRID, _GRID),
        "image_sizes": each_row(SIDE, SIDE),
        "target_sizes": each_row(_GRID, _GRID).int(),
        "spatial_shapes": each_row(_GRID, _GRID),
        "image_merge_sizes": torch.full((ROWS,), 2),
        "image_position_ids": torch.cartesian_prod(*[torch.arange(_GRID)] * 2).repeat(ROWS, 1, 1),
        "high_res_pixel_values": torch.randn(ROWS, 3, SIDE, SIDE),
        "qformer_input_ids": _tokens(_TEXT),
        "aspect_ratio_ids": each_row(1),
        "aspect_ratio_mask": torch.ones(ROWS, 1, 4, dtype=torch.long),
        "bbox": torch.rand(ROWS, _TEXT, 4),
    }
    given = {name: x for name, x in described.items() if name in accepted}
    if "spatial_shapes" in given:
        given["pixel_attention_mask"] = torch.ones(ROWS, patches, dtype=torch.long)
    if "flattened_patches" in accepted:
        places = described["image_position_ids"] + 1
        yield {"flattened_patches": torch.cat([places, torch.randn(ROWS, patches, 64)], -1)}
        return
    name = next(x for x in ("pixel_values", "pixel_values_images") if x in accepted)
    shapes = [
        (ROWS, 3, SIDE, SIDE),
        (ROWS, 1, 3, SIDE, SIDE),
        (ROWS, 2, 3, SIDE, SIDE),
        (ROWS, patches, patch),
        (ROWS, 1, 4, 3, SIDE, SIDE),
    ]
    if {"image_grid_thw", "image_grid_hw"} & given.keys():
        flat = ROWS * patches
        shapes = [(flat, frames * patch), (flat, 3, PATCH, PATCH), (1, flat, 3, PATCH, PATCH)]
        shapes.append((flat, 2 * PATCH, 2 * PATCH, 3))
    elif "target_sizes" in given:
        shapes = [(1, 3, PATCH, ROWS * patches * PATCH)]
    for shape in shapes:
        yield given | {name: torch.randn(shape)}


def image_token(config):
    config = getattr(config, "vlm_config", config)
    return _field(config, "image_token_id", "image_token_index", "image_patch_id", "video_token_id")


def _tokens(length):
    return torch.randint(ORDINARY_TOKENS.start, ORDINARY_TOKENS.stop, (ROWS, length))


def _field(config, *names):
    return next((x for name in names if (x := getattr(config, name, None)) is not None), None)
