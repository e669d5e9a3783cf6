"""Parameter updates and loss scaling."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.op import Drawn, Op
from tests.soundness.simulator.values import FLAGS, POSITIVE, PROBABILITIES, REALS, Context, Values

_ALIGNED_ELEMENTS = 8


def _expect_same_shape(*tensors: Tensor | None) -> None:
    if len({tensor.shape for tensor in tensors if tensor is not None}) > 1:
        raise ValueError("the operands of an update differ in shape")


def _adam(
    param: Tensor,
    grad: Tensor,
    learning_rate: Tensor,
    moment1: Tensor,
    moment2: Tensor,
    moment2_max: Tensor | None,
    beta1_pow: Tensor,
    beta2_pow: Tensor,
    master: Tensor | None,
    skip_update: Tensor | None,
    *,
    beta1: float,
    beta2: float,
    epsilon: float,
    use_global_beta_pow: bool,
    lr_ratio: float = 1.0,
    coeff: float = 0.0,
    with_decay: bool = False,
) -> tuple[Tensor | None, ...]:
    _expect_same_shape(param, grad, moment1, moment2, moment2_max, master)
    if skip_update is not None and skip_update.item():
        return param, moment1, moment2, moment2_max, beta1_pow, beta2_pow, master
    rate = learning_rate.item() * lr_ratio
    moment1 = torch.lerp(grad, moment1, beta1)
    moment2 = torch.lerp(grad.square(), moment2, beta2)
    if moment2_max is not None:
        moment2_max = torch.maximum(moment2_max, moment2)
    spread = ((moment2 if moment2_max is None else moment2_max) / (1 - beta2_pow.item())).sqrt()
    decayed = (param if master is None else master) * (1 - rate * coeff * with_decay)
    updated = decayed - rate / (1 - beta1_pow.item()) * moment1 / (spread + epsilon)
    if not use_global_beta_pow:
        beta1_pow, beta2_pow = beta1_pow * beta1, beta2_pow * beta2
    master = None if master is None else updated
    return updated, moment1, moment2, moment2_max, beta1_pow, beta2_pow, master


def _draw_adam(d: Draw) -> Drawn:
    shape, one = d.shape(), d.pick((1,), (1,), ())
    attrs = {
        name: d.flag(0.4)
        for name in ("amsgrad", "multi_precision", "use_global_beta_pow", "lazy_mode", "with_decay")
    }
    moments = [shape, shape, shape if attrs["amsgrad"] else None]
    master = shape if attrs["multi_precision"] else None
    skip_update = one if d.flag(0.3) else None
    return [shape, shape, one, *moments, one, one, master, skip_update], {
        name: value for name, value in attrs.items() if d.takes(name)
    }


def _sgd(
    param: Tensor, learning_rate: Tensor, grad: Tensor, master: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    _expect_same_shape(param, grad, master)
    updated = (param if master is None else master) - learning_rate.item() * grad
    return updated, None if master is None else updated


def _draw_sgd(d: Draw) -> Drawn:
    shape, has_master = d.shape(), d.flag(0.4)
    shapes = [shape, d.pick((1,), ()), shape, shape if has_master else None]
    return shapes, {"multi_precision": has_master}


def _tensor_list(d: Draw) -> list[Shape]:
    return [d.shape(0, 3, elements=60) for _ in range(d.randint(1, 3))]


def _unscale(tensors: list[Tensor], scale: Tensor) -> tuple[list[Tensor], Tensor]:
    found_infinite = any(not x.isfinite().all() for x in tensors)
    return [x / scale.item() for x in tensors], torch.tensor([found_infinite])


def _at_most_one_infinite(rng: np.random.Generator, shape: Shape, _: Context) -> np.ndarray:
    values = rng.uniform(-3, 3, shape)
    if rng.random() < 0.4:
        values.flat[rng.integers(values.size)] = np.inf
    return values


def _update_loss_scaling(
    tensors: list[Tensor],
    found_infinite: Tensor,
    scaling: Tensor,
    good_steps: Tensor,
    bad_steps: Tensor,
    *,
    incr_every_n_steps: int,
    decr_every_n_nan_or_inf: int,
    incr_ratio: float,
    decr_ratio: float,
    stop_update: bool,
) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
    overflowed = bool(found_infinite.item())
    tensors = [torch.zeros_like(x) if overflowed else x for x in tensors]
    if stop_update:
        return tensors, scaling, good_steps, bad_steps
    good_steps, bad_steps = (good_steps + 1) * (not overflowed), (bad_steps + 1) * overflowed
    if good_steps.item() >= incr_every_n_steps:
        scaling, good_steps = scaling * incr_ratio, good_steps * 0
    if bad_steps.item() >= decr_every_n_nan_or_inf:
        scaling, bad_steps = (scaling * decr_ratio).clamp(min=1), bad_steps * 0
    return tensors, scaling, good_steps, bad_steps


def _draw_update_loss_scaling(d: Draw) -> Drawn:
    return [_tensor_list(d), *[(1,)] * 4], {
        "incr_every_n_steps": d.randint(1, 3),
        "decr_every_n_nan_or_inf": d.randint(1, 3),
        "incr_ratio": 2.0,
        "decr_ratio": 0.5,
        "stop_update": d.flag(0.2),
    }


def _coalesce(
    tensors: list[Tensor], *, set_constant: bool, constant: float, use_align: bool
) -> tuple[list[Tensor], Tensor]:
    if set_constant:
        tensors = [torch.full_like(x, constant) for x in tensors]
    unit = _ALIGNED_ELEMENTS if use_align else 1
    return tensors, torch.cat(
        [functional.pad(x.flatten(), (0, -x.numel() % unit)) for x in tensors]
    )


def _draw_coalesce(d: Draw) -> Drawn:
    copy_data = d.flag(0.7)
    return [_tensor_list(d)], {
        "dtype": d.dtype or "float32",
        "copy_data": copy_data,
        "set_constant": not copy_data,
        "constant": d.pick(0.0, 2.0),
        "use_align": d.flag(),
    }


# Under mixed precision the master copy is wider than the parameter.
_MASTER = {"master_param": Values(REALS.make, ("float32",))}
_MASTER_DTYPE = {"master_param_out": "master_param"}
_STEPS = Values(lambda rng, shape, _: rng.integers(0, 3, shape), ("int32",))
_ADAM = Op(
    _adam,
    _draw_adam,
    _MASTER
    | dict.fromkeys(("moment2", "moment2_max"), POSITIVE)
    | dict.fromkeys(("learning_rate", "beta1_pow", "beta2_pow"), PROBABILITIES)
    | {"skip_update": FLAGS},
    output_dtypes=_MASTER_DTYPE,
)

OPS = {
    "adam_": _ADAM,
    "adamw_": _ADAM,
    "check_finite_and_unscale_": Op(
        _unscale,
        lambda d: ([_tensor_list(d), d.pick((1,), ())], {}),
        {"x": Values(_at_most_one_infinite), "scale": POSITIVE},
        output_dtypes={"found_infinite": "bool"},
    ),
    "coalesce_tensor_": Op(_coalesce, _draw_coalesce, can_be_cut=False),
    "sgd_": Op(_sgd, _draw_sgd, _MASTER, output_dtypes=_MASTER_DTYPE),
    "update_loss_scaling_": Op(
        _update_loss_scaling,
        _draw_update_loss_scaling,
        {
            "found_infinite": FLAGS,
            "prev_loss_scaling": POSITIVE,
            "in_good_steps": _STEPS,
            "in_bad_steps": _STEPS,
        },
        output_dtypes={"out_good_steps": "in_good_steps", "out_bad_steps": "in_bad_steps"},
    ),
}
