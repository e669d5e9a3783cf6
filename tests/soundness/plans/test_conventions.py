"""Plans under a trainer's conventions, executed over distinct microbatches."""

import grpc
import pytest

from tests.soundness.plans.execution import execute
from tests.soundness.plans.features import REGATHERED, plan_features
from tests.soundness.plans.plan import read_plan
from tests.soundness.plans.small_model import small_model

INTERLEAVED = {"stages": 2, "layers": 3, "microbatches": 4, "pipeline": {"virtual_stages": 2}}
FLAT = {"zero": 1, "flat_buffers": True}


@pytest.mark.parametrize(
    ("conventions", "options", "used", "unused"),
    [
        ({"zero": 1}, {"microbatches": 3}, {"weights once", "gradients once"}, {REGATHERED}),
        ({"zero": 2}, {"microbatches": 3}, {"ZeRO-2"}, {"gradients once", REGATHERED}),
        ({"zero": 3}, {"microbatches": 3}, {"ZeRO-3", REGATHERED}, {"weights once"}),
        ({**FLAT, "zero": 3}, {"microbatches": 3}, {REGATHERED, "gradients once"}, set()),
        (FLAT, {}, {"ACCUMULATE", "weights once"}, set()),
        (
            {**FLAT, "regather_activations": True, "overlap_activations": True},
            {**INTERLEAVED, "overlap": True, "replayed": ("dropout", "gelu"), "parts": ("tie",)},
            {"interleaved", "tied parameter", "activations overlapped", "replayed dropout"},
            set(),
        ),
    ],
)
def test_conventions_give_the_unsharded_step(server, conventions, options, used, unused):
    request = small_model(server.rules, "PROPAGATE", conventions=conventions, **options)
    plan = read_plan(request, server.stub.PlanGraph(request), server.rules)
    execute(plan, server.rules)
    features = plan_features(plan)
    assert (used - features, unused & features) == (set(), set())


@pytest.mark.parametrize(
    ("policy", "options", "error"),
    [
        ("CHEAPEST", {"conventions": FLAT}, "policy: got CHEAPEST"),
        ("PROPAGATE", {"conventions": {"zero": 4}}, "training.conventions.zero: got 4"),
        ("PROPAGATE", {"conventions": FLAT, "recompute": True}, "training.recompute: got true"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, policy, options, error):
    with pytest.raises(grpc.RpcError) as refusal:
        server.stub.PlanGraph(small_model(server.rules, policy, **options))
    assert refusal.value.details().startswith(error)
