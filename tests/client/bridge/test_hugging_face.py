"""Folders of safetensors, `save_pretrained` and `generate`."""

import copy
import json
import warnings
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import shardplan.torch
from shardplan import FailedPreconditionError, InvalidArgumentError
from shardplan.torch._runtime.checkpoint import read_shards
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.hugging_face.folder import Folder
from shardplan.torch._runtime.state import state_refs
from shardplan.torch._stages import stored_shardings
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_mesh, device_type
from tests.client.bridge.training import (
    assert_close,
    loss_of,
    parallel_model,
    plan_of,
    state_of,
)


def mixture():
    """With more than ten experts, the keys' order is not the alphabet's."""
    return zoo.mixtral(num_local_experts=12, intermediate_size=8)


def tied_llama():
    return zoo.llama(num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.3)


def lora_classifier():
    base = transformers.GPT2ForSequenceClassification(zoo.gpt2(pad_token_id=0).config)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, fan_in_fan_out=True)
    return peft.get_peft_model(base, config)


def classes():
    return (), {"input_ids": torch.randint(1, 64, (8, 8)), "labels": torch.randint(2, (8,))}


MIXTURE, TIED = zoo.Case(mixture, zoo.text), zoo.Case(tied_llama, zoo.text)
CLASSIFIER = zoo.Case(lora_classifier, classes)


@pytest.fixture(scope="module")
def staged_plan(client):
    return plan_of(
        client, TIED, (2, 2), pipeline=0, microbatches=2, pins={"*_proj.weight": [1, None]}
    )


def started(case, plan, folder, has_init=False):
    with torch.device("meta"):
        model = case.make_model()
    init = model._init_weights if has_init else None
    mesh = device_mesh(plan.mesh.shape)
    return shardplan.torch.parallelize(model, plan, mesh, checkpoint=folder, init=init)


def read(model, plan, folder, **options):
    """What `parallelize` does with a folder for a model on meta, without the time of a trace."""
    grid, shardings = Grid(device_mesh(plan.mesh.shape)), stored_shardings(plan, plan.stored_dtypes)
    read_shards(grid, model, state_refs(model), shardings, folder, real=(), **options)


def start_mixture(plan, folder):
    parts, part = [], Folder._part
    with mock.patch.object(Folder, "_part", lambda *x: parts.append(x[1]) or part(*x)):
        model = started(MIXTURE, plan, folder / "in")
    model.save_pretrained(folder / "out")
    return state_of(model), {int(key.split(".")[5]) for key in parts if ".experts." in key}


def test_a_rank_reads_and_fuses_only_its_own_experts(client, pool, tmp_path):
    saved = MIXTURE.model().bfloat16()
    saved.save_pretrained(tmp_path / "in", max_shard_size="10KB")
    assert len(list((tmp_path / "in").glob("*.safetensors"))) > 1
    pins = {"*.gate_up_proj": [0, None, 1], "*.down_proj": [0, None, None]}
    results = pool.run(start_mixture, plan_of(client, MIXTURE, (2, 2), pins=pins), tmp_path)
    expected = saved.float().state_dict()
    for rank, (state, experts) in enumerate(results):
        assert_close(state, expected, tolerance=0)
        assert experts == set(range(rank // 2 * 6, rank // 2 * 6 + 6))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(loaded.state_dict(), expected, tolerance=0)


def start_classifier(plan, folder):
    with pytest.raises(InvalidArgumentError, match=r"lacks '.*score.*'; pass init="):
        read(CLASSIFIER.model(), plan, folder / "base")
    with pytest.warns(UserWarning, match=r"lacks [^,]*score[^,]*, [^,]*score[^,]*, which start"):
        model = started(CLASSIFIER, plan, folder / "base", has_init=True)
    first = state_of(model)
    loss_of(model, CLASSIFIER).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.save_pretrained(folder / "adapter")

    with pytest.raises(InvalidArgumentError, match="has only an adapter, and the model has no"):
        read(CLASSIFIER.model(), plan, folder / "adapter", has_init=True)
    again = CLASSIFIER.model()
    again.load_state_dict(first)
    shardplan.torch.parallelize(again, plan, device_mesh((4,)), checkpoint=folder / "adapter")
    assert_close(state_of(again), state_of(model), tolerance=0)

    model.save_pretrained(folder / "base")  # Beside the base model's weights.
    with pytest.warns(UserWarning, match="score"):
        both = state_of(started(CLASSIFIER, plan, folder / "base", has_init=True))
    trained = {name: x for name, x in state_of(model).items() if "original_module" not in name}
    assert_close({name: both[name] for name in trained}, trained, tolerance=0)
    return first, loss_of(model, CLASSIFIER).item()


def test_lora_and_a_new_head_start_from_a_base_model_and_are_saved(client, pool, tmp_path):
    base = zoo.gpt2(pad_token_id=0).transformer  # Its keys lack the prefix, as distilgpt2's do.
    base.save_pretrained(tmp_path / "base")
    base.save_pretrained(tmp_path / "plain")
    plan = plan_of(client, CLASSIFIER, (4,), pins={"*.lora_B.*": [0, None]})
    first, loss = pool.run(start_classifier, plan, tmp_path)[0]
    attention = "base_model.model.transformer.h.0.attn.c_attn"
    assert first[f"{attention}.base_layer.weight"].equal(base.h[0].attn.c_attn.weight)
    assert first[f"{attention}.lora_A.default.weight"].all()
    assert not first[f"{attention}.lora_B.default.weight"].any()
    loaded = transformers.GPT2ForSequenceClassification.from_pretrained(tmp_path / "plain")
    loaded = peft.PeftModel.from_pretrained(loaded, tmp_path / "adapter")
    assert loss_of(loaded, CLASSIFIER).item() == pytest.approx(loss, rel=1e-4)


def test_hub_kernels_stay_off(client, tmp_path):
    TIED.model().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.use_kernels
    shardplan.torch.plan(client, model, *TIED.batch(), mesh=2, training=True)
    assert not model.train().use_kernels


def start_after_to_empty(plan, folder):
    model = TIED.model()
    model.model.rotary_emb.inv_freq.fill_(7)
    mesh = device_mesh(plan.mesh.shape)
    shardplan.torch.parallelize(model, plan, mesh, checkpoint=folder, init=model._init_weights)
    return loss_of(model, TIED).item()


def test_init_fills_the_buffers_that_no_checkpoint_has(pool, staged_plan, tmp_path):
    TIED.model().save_pretrained(tmp_path)
    expected = loss_of(TIED.model(), TIED).item()
    assert_close(pool.run(start_after_to_empty, staged_plan, tmp_path), [expected] * 4)


WRONG = {
    "shallow": "lacks 'model.layers.1.self_attn.q_proj.weight'$",
    "foreign": "it has only 0 of the model's tensors",
    "wide": r"has 'model.embed_tokens.weight' as \[65, 32\], but the model's is \[64, 32\]",
    "untied": "different values for 'model.embed_tokens.weight' and 'lm_head.weight'",
    "quantized": "is quantized",
    "integers": "has 'model.norm.weight' as torch.int8",
    "damaged": "cannot be read",
    "empty": "expected a folder with safetensors",
}


def start_from_wrong_folders(plan, folder):
    for name, message in WRONG.items():
        with pytest.raises((InvalidArgumentError, FailedPreconditionError), match=message):
            read(TIED.model(), plan, folder / name, has_init=True)
    with pytest.warns(UserWarning, match=r"the model has no use for model\.layers\.2\."):
        read(TIED.model(), plan, folder / "deep")


def test_a_wrong_folder_is_refused_in_spite_of_init(pool, staged_plan, tmp_path):
    zoo.llama().save_pretrained(tmp_path / "shallow")
    zoo.gpt2().transformer.save_pretrained(tmp_path / "foreign")
    zoo.llama(vocab_size=65, tie_word_embeddings=True).save_pretrained(tmp_path / "wide")
    zoo.llama(num_hidden_layers=2).save_pretrained(tmp_path / "untied")
    zoo.llama(num_hidden_layers=3, tie_word_embeddings=True).save_pretrained(tmp_path / "deep")
    for name in "quantized", "integers", "damaged":
        tied_llama().save_pretrained(tmp_path / name)
    (tmp_path / "quantized/config.json").write_text(json.dumps({"quantization_config": {"a": 1}}))
    state = load_file(tmp_path / "damaged/model.safetensors")
    state["model.norm.weight"] = state["model.norm.weight"].to(torch.int8)
    save_file(state, tmp_path / "integers/model.safetensors")
    (tmp_path / "damaged/model.safetensors").write_bytes(b"short")
    (tmp_path / "empty").mkdir()
    pool.run(start_from_wrong_folders, staged_plan, tmp_path)


def save_in_each_way(plan, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "checkpoint")
        model = started(TIED, plan, folder / "in")
    model.save_pretrained(folder / "together")
    assert (folder / "together/model.safetensors").exists()
    model.save_pretrained(folder / "shards", dist.get_rank() == 2, model.state_dict())
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "alone", state_dict=whole)
    with pytest.raises((OSError, FailedPreconditionError), match="Not a directory"):
        model.save_pretrained(folder / "in/config.json/below")
    return loss_of(model, TIED).item()


def test_a_pipelines_tied_weights_are_saved_whole(pool, staged_plan, tmp_path):
    model = TIED.model()
    model.save_pretrained(tmp_path / "in")
    losses = pool.run(save_in_each_way, staged_plan, tmp_path)
    assert losses == pytest.approx([loss_of(model, TIED).item()] * 4, rel=1e-4)
    for way in "together", "shards", "alone":
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / way)
        assert_close(loaded.state_dict(), model.state_dict(), tolerance=0)
    for way in "together", "shards":
        assert "lm_head.weight" not in load_file(tmp_path / way / "model.safetensors")


def tokens_for(model, rank):
    """Each rank has another prompt, length and way to decode."""
    ways = [{}, {"num_beams": 2}, {"do_sample": True}, {"use_cache": True}]
    torch.manual_seed(rank)
    prompt = torch.randint(3, 64, (1 + rank % 2, 2 + rank)).to(model.device)
    return model.generate(input_ids=prompt, max_new_tokens=1 + rank, **ways[rank]).tolist()


def generate_and_train(case, plan):
    model, rank = parallel_model(case, plan), dist.get_rank()
    with pytest.raises((ValueError, FailedPreconditionError), match="max_new_tokens"):
        model.generate(torch.ones(1, 2, device=device_type()).long(), max_new_tokens=rank)
    expected = tokens_for(case.model().to(device_type()), rank)
    assert tokens_for(model, rank) == expected
    copied = copy.deepcopy(model)
    with torch.no_grad():
        copied.lm_head.weight.neg_()
    assert tokens_for(copied, rank) != expected
    with pytest.raises(FailedPreconditionError, match=r"differ in their next step: .*\.generate"):
        loss_of(model, case) if rank else tokens_for(model, rank)
    hook = model.lm_head.register_forward_pre_hook(write_to_weight)
    with hook, pytest.raises(FailedPreconditionError, match="writes to its parameter"):
        tokens_for(model, rank)
    return loss_of(model, case).item()


def write_to_weight(module, args):
    module.weight.data[0].zero_()


def lora_llama():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)
    return peft.get_peft_model(zoo.llama(initializer_range=0.3), config)


LORA = zoo.Case(lora_llama, zoo.text)


@pytest.mark.parametrize("case", [TIED, LORA], ids=["stages", "lora"])
def test_each_rank_generates_one_processs_tokens(client, pool, staged_plan, case):
    plan = staged_plan if case is TIED else plan_of(client, case, (4,), pins={"*.q_*": [0, None]})
    expected = loss_of(case.model(), case).item()
    assert pool.run(generate_and_train, case, plan) == pytest.approx([expected] * 4, rel=1e-4)
