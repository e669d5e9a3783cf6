"""Hugging Face's Trainer on a mesh, against the same in one process."""

import contextlib
import difflib
import json
import math
import os
import runpy
import shutil
import sys
from unittest import mock

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from torch.nn import functional

import shardplan.torch
from shardplan import InvalidArgumentError
from tests.client.bridge import zoo
from tests.client.bridge.meshes import device_mesh
from tests.support.server_process import REPOSITORY_ROOT

EXAMPLE = REPOSITORY_ROOT / "examples/finetune_lora.py"
ALONE = EXAMPLE.with_stem("finetune_lora_alone")


@contextlib.contextmanager
def launched():
    """With the variables that torchrun sets. Accelerate keeps its state in globals."""
    variables = {}
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        variables |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    try:
        with mock.patch.dict(os.environ, variables):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def run_script(script, *flags):
    with launched(), mock.patch.object(sys, "argv", [str(x) for x in (script, *flags)]):
        runpy.run_path(str(script))["main"]()


def logged(folder, key):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history if key in entry]


def assert_same_weights(folder, other, name="model.safetensors"):
    actual, expected = load_file(folder / name), load_file(other / name)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


def test_the_example_differs_from_its_one_process_form_by_three_lines():
    lines = [[x for x in path.read_text().splitlines() if x] for path in (ALONE, EXAMPLE)]
    assert sorted(x[0] for x in difflib.ndiff(*lines) if x[0] in "+-") == ["+", "+", "+", "-"]


def test_the_example_matches_one_process_after_a_resume_on_another_mesh(
    pool, server_address, tmp_path
):
    words = [f"w{index}" for index in range(64)]
    vocabulary = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w0")
    tokenizer.save_pretrained(tmp_path / "model")
    zoo.CASES["llama"].model().save_pretrained(tmp_path / "model")
    # The third batch is short, and the fourth starts another epoch.
    paragraphs = (" ".join(words[1 + row : 4 + row + row % 5]) for row in range(19))
    (tmp_path / "text").write_text("\n\n".join(paragraphs))
    flags = tmp_path / "text", "--model", tmp_path / "model", "--length", 6, "--output"
    alone, meshes = tmp_path / "alone", tmp_path / "meshes"

    run_script(ALONE, *flags, alone, "--steps", 4)
    flags = *flags, meshes, "--server", server_address
    pool.run(run_script, EXAMPLE, *flags, "--steps", 2, "--mesh", 2, 2)
    pool.run(run_script, EXAMPLE, *flags, "--steps", 4)
    for key in "loss", "grad_norm":
        expected = logged(alone / "checkpoint-4", key)
        assert len(expected) == 4
        assert logged(meshes / "checkpoint-4", key) == pytest.approx(expected, rel=1e-4)
    assert_same_weights(meshes, alone, "adapter_model.safetensors")


def rows(count):
    generator = torch.Generator().manual_seed(count)
    tokens = [torch.randint(1, 64, (3 + row % 4,), generator=generator) for row in range(count)]
    return [{"input_ids": x, "labels": x} for x in tokens]


def collate(batch):
    tokens = torch.stack([functional.pad(x["input_ids"], (0, 6 - len(x["labels"]))) for x in batch])
    labels = tokens.where(tokens > 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def squared_loss(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:]
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return losses.square().sum() / num_items_in_batch


def mean_logit(prediction):
    return {"logit": prediction.predictions[prediction.label_ids >= 0].mean()}


DEEP = zoo.Case(lambda: zoo.llama(num_hidden_layers=2, tie_word_embeddings=True), zoo.text)


def trainer_for(folder, address=None, model=None, count=16, given=(), **changes):
    """One process has no address."""
    options = {
        "max_steps": 3,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "accelerator_config": {"split_batches": True},
        "logging_steps": 1,
        "save_steps": 1,
        "disable_tqdm": True,
        "use_cpu": not dist.is_initialized() or dist.get_backend() == "gloo",
    }
    args = transformers.TrainingArguments(folder, **options | changes)
    common = model or DEEP.model(), args, collate, rows(count), rows(11)
    given = dict(given)
    if address is None:
        return transformers.Trainer(*common, **given)
    if address != "parallelized":
        given["client"] = shardplan.Client(address)
    return shardplan.torch.Trainer(*common, **given)


def train_with_everything(folder, address=None):
    given = {"compute_metrics": mean_logit}
    if address:
        options = {"pipeline": "pp", "pins": {"*_proj.weight": ["tp", None]}}
        given |= {"mesh": {"pp": 2, "tp": 2}, "plan_options": options}
    with launched():
        trainer = trainer_for(
            folder,
            address,
            count=21,
            given=given,
            gradient_accumulation_steps=2,
            eval_strategy="steps",
            eval_steps=1,
            load_best_model_at_end=True,
            metric_for_best_model="loss",
            save_total_limit=2,
        )
        trainer.train()
        trainer.save_model()
        return trainer.state.best_global_step, trainer.predict(rows(11)).predictions


def test_a_pipeline_accumulates_clips_evaluates_and_keeps_the_best(pool, server_address, tmp_path):
    alone, mesh = tmp_path / "alone", tmp_path / "mesh"
    best, predictions = train_with_everything(alone)
    assert best < 3
    for result in pool.run(train_with_everything, mesh, server_address):
        torch.testing.assert_close(result, (best, predictions), rtol=1e-3, atol=1e-4)
    for key in "loss", "grad_norm", "eval_loss", "eval_logit":
        expected = logged(alone / "checkpoint-3", key)
        assert logged(mesh / "checkpoint-3", key) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert sorted(os.listdir(mesh)) == sorted(os.listdir(alone))
    assert_same_weights(mesh, alone)

    shutil.rmtree(mesh / "checkpoint-3")
    with launched():
        trainer_for(mesh, count=21, gradient_accumulation_steps=2).train(
            resume_from_checkpoint=True
        )
    assert_same_weights(mesh / "checkpoint-3", alone / "checkpoint-3")


def train_in_bfloat16(folder, address=None):
    model, dtypes = zoo.CASES["llama"].model(), set()

    def loss(outputs, *args, **kwargs):
        dtypes.add((outputs.logits.dtype, outputs.logits.bfloat16().float().equal(outputs.logits)))
        return squared_loss(outputs, *args, **kwargs)

    with launched(), contextlib.ExitStack() as stack:
        if address:
            client, mesh = stack.enter_context(shardplan.Client(address)), device_mesh((4,))
            batch = collate(rows(2))
            options = {"mesh": mesh, "training": True, "batch": "per_rank"}
            plan = shardplan.torch.plan(client, model, (), batch, **options)
            shardplan.torch.parallelize(model, plan, mesh)
        changes = {"bf16": True, "gradient_checkpointing": True, "optim": "sgd"}
        given = {"compute_loss_func": loss}
        trainer_for(folder, address and "parallelized", model, given=given, **changes).train()
    return dtypes


def test_a_parallelized_model_trains_in_bfloat16_on_a_loss_of_the_users(
    pool, server_address, tmp_path
):
    assert train_in_bfloat16(tmp_path / "alone") == {(torch.float32, True)}
    dtypes = pool.run(train_in_bfloat16, tmp_path / "mesh", server_address)
    assert dtypes == [{(torch.float32, True)}] * 4
    for key in "loss", "grad_norm":
        expected = logged(tmp_path / "alone/checkpoint-3", key)
        assert logged(tmp_path / "mesh/checkpoint-3", key) == pytest.approx(expected, rel=1e-2)


def train_in_microbatches(folder, address=None):
    given = {"plan_options": {"microbatches": 2}} if address else {}
    with launched():
        model = zoo.CASES["llama"].model()
        trainer = trainer_for(folder, address, model, given=given, bf16=True, max_steps=1)
        return trainer.train().training_loss


def test_bfloat16_leaves_alone_the_logits_that_were_not_kept(pool, server_address, tmp_path):
    losses = pool.run(train_in_microbatches, tmp_path, server_address)
    assert losses == pytest.approx([train_in_microbatches(tmp_path)] * 4, rel=1e-3)


def predict_with_a_router(folder, address=None):
    with launched():
        model = zoo.Case(lambda: zoo.mixtral(output_router_logits=True), zoo.text).model()
        trainer = trainer_for(folder, address, model, per_device_eval_batch_size=4)
        predictions = trainer.predict(rows(4)).predictions
        assert address is None or trainer.plan.settings.per_rank
        return len(predictions), predictions[1]


def test_a_routers_logits_leave_the_other_predictions_in_place(pool, server_address, tmp_path):
    results = pool.run(predict_with_a_router, tmp_path, server_address)
    torch.testing.assert_close(results, [predict_with_a_router(tmp_path)] * 4)


def train_on_a_sample(folder, address=None):
    with launched():
        trainer = trainer_for(folder, address, zoo.CASES["llama"].model(), 9, max_steps=1)
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(range(8))
        return trainer.train().training_loss


def test_rows_are_filler_by_the_samplers_count(pool, server_address, tmp_path):
    losses = pool.run(train_on_a_sample, tmp_path, server_address)
    assert losses == pytest.approx([train_on_a_sample(tmp_path)] * 4, rel=1e-5)


def train_on_a_mean_of_own_rows(folder, address):
    class OwnLoss(shardplan.torch.Trainer):
        def compute_loss(self, model, inputs, **_):
            labels = inputs.pop("labels")
            return functional.cross_entropy(model(**inputs).logits.transpose(1, 2), labels)

    with launched(), mock.patch.object(shardplan.torch, "Trainer", OwnLoss, create=True):
        model, changes = zoo.CASES["llama"].model(), {"logging_nan_inf_filter": False}
        return trainer_for(folder, address, model, 3, max_steps=1, **changes).train().training_loss


def test_a_subclass_gets_no_rank_without_labels_in_a_short_batch(pool, server_address, tmp_path):
    losses = pool.run(train_on_a_mean_of_own_rows, tmp_path, server_address)
    assert losses == pytest.approx([math.log(64)] * 4, rel=0.05)


@pytest.mark.parametrize(
    "change",
    [{"optim": "adafactor"}, {"auto_find_batch_size": True}, {"save_on_each_node": True}],
    ids=lambda change: next(iter(change)),
)
def test_what_cannot_be_honoured_is_refused_by_name(server_address, tmp_path, change):
    ((field, value),) = change.items()
    with launched(), pytest.raises(InvalidArgumentError, match=f"args.{field}: got {value!r}"):
        trainer_for(tmp_path, server_address, **change)
