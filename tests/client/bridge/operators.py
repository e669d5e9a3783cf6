"""Calls of PyTorch's operators, by family. Each argument's name says which tensor it gets."""

import inspect
import math

import torch
from torch import nn
from torch.nn import functional as f


def operands():
    """Floating-point ones are trained."""
    torch.manual_seed(0)
    return {
        "x": torch.randn(5, 6),
        "y": torch.randn(5, 6),
        "unit": torch.rand(5, 6) * 0.8 + 0.1,
        "row": torch.randn(6),
        "column": torch.randn(5, 1),
        "number": torch.randn(()),
        "half": torch.randn(5, 6).bfloat16(),
        "w": torch.randn(7, 6),
        "bias": torch.randn(7),
        "cube": torch.randn(5, 8, 6),
        "mask": torch.randn(5, 6) > 0,
        "ids": torch.randint(5, (5, 6)),
        "picks": torch.tensor([4, 0, 2]),
        "halves": torch.randint(-2, 3, (5, 6)) / 2,
    }


def _assigned(x, where, value):
    x = x.clone()
    x[where] = value
    return x


def _changed_through_views(x, y):
    x = x * 2
    x[:, 1:3].mul_(y[:, :2])
    x.t()[0] += y[:, 5]
    return x.relu_()


def _without_gradient(x):
    with torch.no_grad():
        scale = x.float().abs().amax()
    return x / scale + x.detach().sin() + x.data.cos()


def _autocast(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        return f.linear(x, w).softmax(-1)


POINTWISE = {
    "add": lambda x, row: torch.add(x, row, alpha=3) + 2,
    "subtract": lambda x, column: 1 - (x - column) - 0.5 + torch.rsub(x, column, alpha=2),
    "multiply": lambda x, y, number: -x * y * 3 * number,
    "divide": lambda x, unit: x / unit / 4 + 2 / unit,
    "promote": lambda x, half, ids, mask: (half + x) * ids - mask * 0.5 + ids / 3,
    "narrow_number": lambda half, number: half * number,
    "integers": lambda ids: (ids * 3 + 1) // 2 % 3 - (ids & 1) + (ids << 1) + ids.sqrt(),
    "infinite": lambda unit: (unit.detach() * math.inf, unit - math.inf, unit.detach() / 0),
    "logic": lambda x, y, mask: (x > y) & ~mask | (x <= 0) ^ x.isnan() + mask * mask,
    "where": lambda x, row, half, mask: mask.where(~mask, mask) * torch.where(mask, row, half) + x,
    "where_number": lambda x, mask: torch.where(mask, x, 0.0) + torch.where(mask, 1.0, -2.0),
    "masked_fill": lambda x, mask: x.masked_fill(mask[0], -math.inf).exp(),
    "masked_fill_tensor": lambda x, mask, number: x.masked_fill(mask, number),
    "clamp": lambda x, row: x.clamp(-1, 1) + x.clamp(min=row) + x.clamp_max(0) + x.maximum(row),
    "power": lambda x, unit: x**2 + unit**x + 2**x + unit.rsqrt() + unit.log(),
    "three": lambda x, y, row: x.lerp(y, row) + x.addcmul(y, row, value=2),
    "relus": lambda x: f.relu(x) + f.relu6(x) + f.leaky_relu(x) + f.elu(x) + f.selu(x) + f.celu(x),
    "smooth": lambda x: f.gelu(x) + f.gelu(x, approximate="tanh") + f.silu(x) + f.mish(x),
    "sigmoids": lambda x: f.logsigmoid(x) + f.hardsigmoid(x) + f.hardswish(x) + f.softplus(x),
    "shrinks": lambda x: f.softsign(x) + f.tanhshrink(x) + f.softshrink(x) + f.hardtanh(x),
    "prelu": lambda x, row: f.prelu(x, row),
    "sign": lambda x: x.sgn(),
    "glu": lambda x: f.glu(x),
    "cast": lambda x, ids: x.double().float() + (x * 3).long() + ids.to(x),
    "complex": lambda x, y: torch.view_as_real(
        torch.view_as_complex(x.reshape(5, 3, 2)) * torch.polar(y[:, :3].abs(), y[:, 3:])
    ),
    "complex_arguments": lambda x, y: (
        torch.constant_pad_nd(torch.complex(x, y), (1, 1), 2j).imag,
        f.pairwise_distance(torch.complex(x, y), torch.complex(y, x)),
    ),
    "detached": _without_gradient,
    "autocast": _autocast,
}

VIEWS = {
    "reshape": lambda cube: (cube.reshape(40, 6), cube.view(5, 2, 4, 6), cube.flatten(1)),
    "regroup": lambda x, number: (x.view(6, 5), x.t().reshape(-1), number.view(1, 1).view(())),
    "squeeze": lambda column, x: (column.squeeze(), x.squeeze(0), x[:, None, :, None].squeeze(1)),
    "permute": lambda cube: (cube.permute(2, 0, 1).mT, cube.movedim(0, -1), cube.mT.mT),
    "expand": lambda column, row: (column.expand(3, -1, 6), row.expand(5, 6).expand(2, 5, 6)),
    "repeat": lambda x, column: (x.repeat(2, 1, 3), column.repeat(1, 5), x.tile(2)),
    "repeat_interleave": lambda x: x.repeat_interleave(2, dim=1),
    "pixel_shuffle": lambda cube: f.pixel_shuffle(cube.view(5, 8, 2, 3), 2),
    "meshgrid": lambda row, bias: torch.meshgrid(row, bias, indexing="ij"),
    "bits": lambda x: x.detach().view(torch.int32),
}

SLICING = {
    "slice": lambda x: (x[1:], x[:, -4:-1], x[::2, 1::3], x[:99], x[3:1], x.narrow(1, 2, 2)),
    "select": lambda cube, column: (cube[-1], cube[:, 2, 3], column[:, 0]),
    "cat": lambda x, column, half: torch.cat([x, column, half, x[:, :0]], -1),
    "cat_legacy_empty": lambda x: torch.cat([torch.tensor([]), x, x], -2),
    "stack": lambda x, y: (torch.stack([x, y], -1), torch.stack([x]), torch.vstack([x, y])),
    "split": lambda x: (x.split(4, 1), x.split([1, 0, 4]), x.chunk(2)[1], x.tensor_split(3)),
    "unbind": lambda x, column: (x.unbind(1)[2], column.unbind(1)),
    "pad": lambda x: (f.pad(x, (1, 2), value=3.0), f.pad(x, (-1, 2, 0, -2))),
    "pad_modes": lambda cube: [
        f.pad(cube, (2, 3), m) for m in ("reflect", "replicate", "circular")
    ],
    "pad_cropped": lambda cube: [
        f.pad(cube, widths, m) for m in ("reflect", "circular") for widths in ((-1, 2), (2, -1))
    ],
    "roll": lambda x: (x.roll(2, 1), x.roll(-1), x.roll((1, 2), (0, 1))),
    "flip": lambda x: (x.flip(1), x.flip(0, -1), x.rot90()),
    "triangles": lambda cube: cube.tril(1) - cube.triu(-1),
    "diagonal": lambda cube, x, row: (cube.diagonal(1, 2, 1), x.trace(), row.diag()),
    "diff": lambda x: x.diff(dim=-1, prepend=x[:, :1]),
    "windows": lambda x, cube: (x.unfold(1, 3, 2), f.unfold(cube[:, None], 2)),
    "assign": lambda x, y: (_assigned(x, (..., 0), 1.0), _assigned(x, slice(1, 3), y[0])),
    "assign_strided": lambda x, y: _assigned(x, (..., slice(0, None, 2)), y[:, :3]),
    "in_place": _changed_through_views,
}

REDUCTIONS = {
    "sum": lambda cube, number: (cube.sum(), cube.sum((0, -1), True), number.sum()),
    "count": lambda mask, ids, x: (
        mask.sum(0),
        ids.int().sum(),
        x.detach().sum(0, dtype=torch.int64),
    ),
    "mean": lambda x, half: (x.mean(), x.mean(0), half.mean(-1, keepdim=True)),
    "prod": lambda x: (x.prod(), x.prod(0)),
    "truth": lambda mask, ids: (mask.any(), mask.all(0), ids.any(1, True), mask.amax(0)),
    "extremes": lambda x, ids: (x.max(), x.amin(0), (-x.abs()).amax(0, True), ids.amin(0)),
    "extremes_with_ties": lambda x: (x.round() + x - x.detach()).amax(0),
    "extremes_and_indices": lambda x: (*x.max(0), *x.min(-1, True), x.argmax(), x.argmin(1)),
    "logsumexp": lambda x: x.logsumexp(0),
    "norms": lambda x: (x.norm(), x.norm(1, 0), x.norm(math.inf, 1), f.normalize(x)),
    "spread": lambda x: (x.var(), x.std(0), *torch.var_mean(x, 0, correction=0, keepdim=True)),
    "cosine": lambda x, y: f.cosine_similarity(x, y),
    "softmax": lambda x, half: (x.softmax(0), x.log_softmax(-1), half.softmax(1, torch.float32)),
    "scans": lambda x, mask: (x.cumsum(0), mask.cumsum(1), x.cumprod(0), x.logcumsumexp(1)),
    "running_extremes": lambda x: (*x.cummax(0), *x.cummin(1)),
    "sorts": lambda x: (*x.sort(0), x.argsort(descending=True), *x.topk(2)),
}

LOSSES = {
    "mse": lambda x, y: (f.mse_loss(x, y), f.mse_loss(x, y, reduction="none")),
    "l1": lambda x, y: (f.l1_loss(x, y), f.smooth_l1_loss(x, y), f.huber_loss(x, y)),
    "binary": lambda x, unit: f.binary_cross_entropy(x.sigmoid(), unit.detach()),
    "certain": lambda x, mask: f.binary_cross_entropy((x * 99).sigmoid(), mask.float()),
    "binary_logits": lambda x, unit, row: f.binary_cross_entropy_with_logits(
        x, unit, reduction="sum", pos_weight=row.detach().abs()
    ),
    "divergence": lambda x, unit: f.kl_div(x.log_softmax(1), unit, reduction="batchmean"),
    "triplet": lambda x, y, unit: f.triplet_margin_loss(x, y, unit),
    "cosine": lambda x, y, mask: f.cosine_embedding_loss(x, y, mask[:, 0] * 2 - 1),
    "margin": lambda x, y, mask: f.margin_ranking_loss(x, y, mask * 2.0 - 1),
    "poisson": lambda x, unit: f.poisson_nll_loss(x, unit),
}

CONTRACTIONS = {
    "matmul": lambda x, w, cube: (x @ w.T, x.T @ x, cube @ w.T, x @ cube.mT, cube.mT.bmm(cube)),
    "vectors": lambda x, row, cube: (x @ row, row @ x.T, row @ row, cube @ row, row.outer(row)),
    "linear": lambda cube, w, bias, row: (f.linear(cube, w, bias), f.linear(row, w, bias)),
    "odd_linear": lambda x, w, row, number: (f.linear(x, row), f.linear(x, w, number)),
    "addmm": lambda cube, w, bias: torch.addmm(bias, cube.view(40, 6), w.T).view(5, 8, 7),
    "scaled_addmm": lambda x, w, column: torch.addmm(column, x, w.T, beta=2, alpha=3),
    "baddbmm": lambda cube, row: torch.baddbmm(row, cube.mT, cube, beta=0.5, alpha=2),
    "einsum": lambda cube, x: (torch.einsum("bsd,bd->bs", cube, x), torch.einsum("ji", x)),
    "ellipsis": lambda cube, w: torch.einsum("...d,ed->...e", cube, w),
    "three_operands": lambda x, w, bias: torch.einsum("bd,ed,e->b", x, w, bias),
    "einsum_diagonal": lambda x: torch.einsum("ii->i", x[:, :5]),
    "tensordot": lambda cube, x: torch.tensordot(cube, x, ([0, 2], [0, 1])),
}

INDEXING = {
    "embedding": lambda x, ids: (f.embedding(ids, x), f.embedding(ids, x, padding_idx=3)),
    "one_hot": lambda ids: f.one_hot(ids, 5),
    "index_select": lambda x, picks: (x.index_select(1, picks), x.index_select(0, picks[0])),
    "gather": lambda x, ids: (x.gather(1, ids), x.gather(0, ids[:3, :2]), x.take(ids)),
    "take_along_dim": lambda x, ids: x.take_along_dim(ids[:, :1], 1),
    "index": lambda cube, ids, picks: (cube[ids], cube[:, picks - 5], cube[picks, :, picks]),
    "index_by_lists": lambda x, ids: (x[:, [2, 0]], x[torch.arange(5), ids[:, 0]]),
    "scatter": lambda x, y: (
        x.scatter(1, x.argsort()[:, :2], y[:, :2]),
        x.scatter(1, x.argsort()[:, :1], 2),
    ),
    "scatter_add": lambda x, y, ids: (
        x.scatter_add(0, ids, y),
        x.scatter_reduce(1, ids, y, "amax"),
    ),
    "put": lambda x, y, picks: (_assigned(x, picks, y[:3]), _assigned(x, (..., picks), y[:, :3])),
    "put_apart": lambda cube, picks: _assigned(cube, (picks, slice(None), picks), cube[:3, :, 0]),
    "accumulate": lambda x, y, ids: (x.index_add(0, ids[:, 0], y), x.index_add(1, ids[0], y)),
    "put_where": lambda x, row, mask: (_assigned(x, mask, 0.0), _assigned(x, mask[:, 0], row)),
    "put_in_turn": lambda x, y: (
        _assigned(x, torch.arange(5) % 2 == 0, y[:3]),
        _assigned(x, (slice(None), torch.arange(6) > 3), y[:, :2]),
        _assigned(x, (slice(None), torch.arange(6) > 3), y[:, :1]),
    ),
    "put_nowhere": lambda x, y: _assigned(x, slice(3, 1, 2), y[:0]),
    "masked_scatter": lambda x, y, mask: (
        x.masked_scatter(mask, y),
        x.masked_scatter(mask[:, :1].expand(5, 6), y),
        x.masked_scatter(mask[0], y),
        x.masked_scatter(torch.arange(5)[:, None] > 2, y.flatten()[:13]),
    ),
    "searchsorted": lambda x, y, row: (
        torch.searchsorted(x.sort().values, y, right=True),
        torch.searchsorted(row.sort().values, y),
    ),
    "positions": lambda mask, picks: (
        mask.nonzero_static(size=7),
        torch.repeat_interleave(picks, output_size=6),
    ),
    "solve_triangular": lambda x, cube: (
        torch.linalg.solve_triangular(x[:, :5], cube[:, :5], upper=False, unitriangular=True),
        torch.linalg.solve_triangular(
            cube[:, :6] / 4, x, upper=True, left=False, unitriangular=True
        ),
    ),
    "index_fill": lambda x, y, picks: (x.index_fill(1, picks, 2), x.index_copy(0, picks, y[:3])),
    "bucketize": lambda x: torch.bucketize(x.detach(), torch.tensor([-1.0, 0.0, 1.0])),
    "isin": lambda ids, picks: torch.isin(ids, picks),
}

FACTORIES = {
    "filled": lambda x: (
        torch.zeros(5, 6) + x,
        x.new_ones(3),
        torch.full_like(x, 2, dtype=torch.int32),
    ),
    "fill": lambda x, number: (x.clone().fill_(number), x.clone().zero_(), x.new_full((2,), 1.5)),
    "sequences": lambda x: (torch.arange(6, device=x.device) * x, torch.linspace(0, 1, 5)),
    "eye": lambda x: torch.eye(5, 6) * x,
    "literal": lambda x: x * torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device),
    "causal_mask": lambda x: x + torch.full((5, 6), -1e9).triu(1),
}


def _sampled(cube, halves, padding, corners):
    grid = halves.view(5, 1, 3, 2)
    return f.grid_sample(cube[:, None], grid, padding_mode=padding, align_corners=corners)


def _attended(cube, mask):
    heads = cube.view(1, 5, 2, 4, 6)  # No kernel takes this many dims.
    hides_a_row = mask[:4, :4] & (torch.arange(4) != 1).view(4, 1)
    return f.scaled_dot_product_attention(heads, heads, heads, hides_a_row)


# PyTorch's decompositions of these have their values, but other gradients.
DECOMPOSED = {
    "margin": lambda halves, ids: f.multi_margin_loss(halves, ids[:, 0]),
    "multilabel_margin": lambda halves, ids: f.multilabel_margin_loss(
        halves, f.pad(ids[:, :2], (0, 4), value=-1)
    ),
    "lone_row": lambda row, ids: f.multilabel_margin_loss(row, ids[0], reduction="none"),
    "distances": lambda halves: torch.cdist(halves, halves, 2, "use_mm_for_euclid_dist"),
    "border": lambda cube, halves: _sampled(cube, halves, "border", True),
    "reflection": lambda cube, halves: _sampled(cube, halves, "reflection", True),
    "zeros": lambda cube, halves: _sampled(cube, halves, "zeros", False),
    "hidden_row": _attended,
    "repeated_fill": lambda x, ids, number: x.index_fill(0, ids[0], number),
    "statistics": lambda x: sum(torch.native_layer_norm(x, [6], None, None, 1e-5)),
    "renorm": lambda half: half.renorm(2, 0, 99),
}

FAMILIES = {
    "pointwise": POINTWISE,
    "views": VIEWS,
    "slicing": SLICING,
    "reductions": REDUCTIONS,
    "losses": LOSSES,
    "contractions": CONTRACTIONS,
    "indexing": INDEXING,
    "factories": FACTORIES,
    "decomposed": DECOMPOSED,
}

RANDOM = {
    "dropout": lambda x: (f.dropout(x, 0.5), f.dropout(x, 0.5), f.dropout(x, 1.0)),
    "channel_dropout": lambda cube: (f.dropout1d(cube, 0.5), f.alpha_dropout(cube, 0.5, True)),
    "uniform": lambda x: (torch.rand(5, 6), torch.rand_like(x), x.new_empty(5, 1).bernoulli_(0.5)),
    "normal": lambda x: (torch.randn(5, 6), torch.randn_like(x), torch.empty(5).normal_(1, 2)),
    "integers": lambda ids: (torch.randint(3, 9, (5, 6)), torch.randint_like(ids, 4)),
    "rates": lambda unit: torch.bernoulli(unit),
    "gumbel": lambda x: f.gumbel_softmax(x, hard=True),
}


class _Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.names = list(inspect.signature(function).parameters)
        for name, tensor in operands().items():
            if name in self.names and tensor.is_floating_point():
                self.register_parameter(f"{name}_", nn.Parameter(tensor))
            elif name in self.names:
                self.register_buffer(f"{name}_", tensor)

    def forward(self):
        return self.function(*(getattr(self, f"{name}_") for name in self.names))


class Calls(nn.Module):
    """Returns each call's results by its name, and a loss that depends on them all."""

    def __init__(self, functions):
        super().__init__()
        self.calls = nn.ModuleDict({f"{name}_": _Call(x) for name, x in functions.items()})

    def forward(self):
        results = {name: call() for name, call in self.calls.items()}
        leaves = torch.utils._pytree.tree_leaves(results)
        # The sine gives each element a gradient of its own.
        terms = [x.float().clamp(-9, 9).sin().sum() for x in leaves if x.requires_grad]
        return {"loss": torch.stack(terms).sum(), **results}


class Around(nn.Module):
    """A linear layer of four features, and `body(self, x)` as the forward pass."""

    def __init__(self, body):
        super().__init__()
        self.body, self.linear = body, nn.Linear(4, 4)

    def forward(self, x):
        return self.body(self, x)
