"""A plan in words: the model, the hardware, and what each mesh dim carries."""

import re

import pytest
import torch

import shardplan.torch
from shardplan import Graph, Mesh
from tests.workloads import job_request, plan_request

DATA, TENSOR = "4-way data parallelism", "8-way tensor parallelism"


def titles(client, request):
    """Each sentence up to its colon, less its percentages."""
    sentences = client.plan_graph(request).response.description.parallelism
    return [re.sub(r" \(\d+%.*?\)", "", sentence.split(":")[0]) for sentence in sentences]


def pinned(model, pins, **options):
    request = plan_request(model, training=True, pins=pins, **options)
    return request | {"policy": "PROPAGATE", "cluster": {}}


@pytest.mark.parametrize(
    ("model", "pins", "mesh", "expected"),
    [
        ("llama", "data", [4], [DATA]),
        ("rnn", "data", [4], [DATA]),
        ("resnet", "data", [4], ["4-way replication"]),  # Its first batch norm gathers the batch.
        ("llama", "fsdp", [4], [f"{DATA}, fully sharded"]),
        ("llama", "megatron", [4, 8], [DATA, TENSOR]),
        ("gpt", "megatron", [4, 8], [DATA, TENSOR]),
        ("mlp", "megatron", [4, 8], [DATA, TENSOR]),
        ("llama", "batch", [4, 1, 8], [DATA, "No parallelism", "8-way replication"]),
    ],
)
def test_pins_are_named_as_people_name_them(client, model, pins, mesh, expected):
    assert titles(client, pinned(model, pins, mesh=mesh)) == expected


@pytest.mark.parametrize(
    ("zero", "words"), [(1, "with ZeRO-1"), (2, "with ZeRO-2"), (3, "fully sharded (ZeRO-3)")]
)
def test_data_parallelism_has_its_zero_level(client, zero, words):
    request = pinned("llama", "fsdp", mesh=[4])
    request["training"] |= {"microbatches": 4, "conventions": {"zero": zero}}
    assert titles(client, request) == [f"{DATA}, {words}"]


def test_weights_that_are_cast_before_they_are_gathered_count_as_sharded(client):
    graph = Graph()
    weight = graph.input("w", [64, 64], [0, None], parameter=True)
    narrow = graph.op("cast", [weight], {"dtype": "bfloat16"})
    graph.output(
        graph.op("matmul", [graph.input("x", [512, 64], [0, None], dtype="bfloat16"), narrow])
    )
    assert titles(client, graph.request(Mesh([4]), policy="propagate")) == [
        f"{DATA}, fully sharded"
    ]


def test_norms_on_a_share_of_the_tokens_are_sequence_parallelism(client):
    request = pinned("llama", "megatron")
    graph = request["graph"]
    graph["pins"] = [
        {"tensor": node["outputs"][0], "dist_attr": {"dims_mapping": [0, 1, -1]}}
        for node in graph["nodes"]
        if node["op"] in ("rms_norm", "add")
    ]
    graph["pins"] += [
        {"tensor": node["outputs"][0], "dist_attr": {"dims_mapping": [0, -1, 1]}}
        for node in graph["nodes"]
        if node["op"] == "matmul" and not node["inputs"][1].endswith((".o.weight", "down.weight"))
    ]
    assert titles(client, request) == [DATA, f"{TENSOR}, with sequence parallelism"]


def test_long_sequence_is_context_parallelism(client):
    (title,) = titles(client, job_request("llama-8b-long", layers=16))
    assert title.startswith("8-way context parallelism")


def test_pipeline_sums_up_its_stages(client):
    request = pinned("llama", "megatron", layers=4, mesh=[4, 2, 8])
    request["training"] |= {"microbatches": 6, "pipeline": {"mesh_dim": 1, "virtual_stages": 2}}
    assert client.plan_graph(request).response.description.parallelism == [
        f"{DATA}: the devices divide the batch.",
        "2-way pipeline parallelism: the devices divide the layers, in 2 interleaved chunks each, "
        "and pass on 6 microbatches in a step.",
        f"{TENSOR}: the devices divide each layer's features.",
    ]


def test_stacked_experts_are_expert_parallelism_beside_data(client):
    request = plan_request("moe", layers=4, training=True, pins="megatron")
    first, _ = titles(client, request)
    assert first.startswith("4-way mix of expert parallelism and data parallelism")


def test_routed_experts_are_expert_parallelism(client):
    graph = Graph()
    rows, stack = [0, None], [0, None, None]
    operands = [
        graph.input("x", [64, 32], rows),
        graph.input("up", [8, 32, 16], stack, parameter=True),
        graph.input("down", [8, 16, 32], stack, parameter=True),
        graph.input("chosen", [64, 2], rows, dtype="int64"),
        graph.input("gates", [64, 2], rows),
    ]
    graph.node("moe_experts", operands, ["y", None])
    graph.output("y")
    request = graph.request(Mesh([4]), policy="propagate", expert_parallel=True)
    assert titles(client, request) == ["4-way expert parallelism"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (96, "data parallelism: the devices divide the batch."),
        (92, "data parallelism (92% of the flops): the devices divide the batch."),
        (
            75,
            "mix of data parallelism (75% of the flops) and tensor parallelism (25%): "
            "the devices divide the batch and each layer's features.",
        ),
    ],
)
def test_each_kind_has_its_share_of_the_flops(client, rows, expected):
    graph = Graph()
    for name, count, x_cut, weight_cut in ("a", rows, 0, None), ("b", 100 - rows, None, 0):
        x = graph.input(f"{name}.x", [2 * count, 64], [x_cut, None])
        weight = graph.input(name, [64, 64], [None, weight_cut], parameter=True)
        graph.output(graph.op("matmul", [x, weight]))
    plan = client.plan_graph(graph.request(Mesh([2]), policy="propagate"))
    assert plan.response.description.parallelism == [f"2-way {expected}"]


def test_bridge_names_the_model_after_its_class(client, tmp_path):
    plan = shardplan.torch.plan(client, torch.nn.Linear(4, 8), torch.zeros(2, 4), mesh=(2,))
    plan.save(tmp_path / "plan.json")
    loaded = shardplan.torch.load_plan(tmp_path / "plan.json")
    assert loaded.response.description.model == "Linear with 40 parameters"


def test_page_opens_with_the_description_which_is_no_part_of_the_fingerprint(client, show):
    request = pinned("llama", "megatron", layers=32)
    unnamed = client.plan_graph(request)
    assert unnamed.response.description.hardware == "32 devices of 400 TFLOP/s, priced by raw rates"
    request["graph"]["name"] = "Llama-3"
    assert client.plan_graph(request).fingerprint == unnamed.fingerprint

    request["cluster"] = {"hardware": {"device": "h200"}, "memory_bytes": 10**12}
    plan = client.plan_graph(request)
    page = show(plan)
    assert page.each("h1, .subtitle") == [
        "Training step of Llama-3 with 8.03B parameters",
        f"On {plan.response.description.hardware}",
    ]
    assert plan.response.description.hardware.startswith("32 h200 devices of ")
    assert page.each("dt") == ["m0", "m1"]
    assert page.each("dd") == plan.response.description.parallelism
