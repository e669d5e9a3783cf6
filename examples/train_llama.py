"""Teaches a small Llama to count, on as many processes as torchrun starts.

    shardplan-server &
    torchrun --standalone --nproc-per-node=4 examples/train_llama.py --mesh 2 2 --folder run

Run it again with more --steps: it goes on from the folder's plan and checkpoint, with no server.
It runs on accelerators if every process can have one, and else on the CPU.
"""

import argparse
import os
import re
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import shardplan
import shardplan.torch

BATCH, LENGTH, VOCABULARY = 16, 32, 256


def batch_for(step: int) -> dict[str, torch.Tensor]:
    """Every rank passes the whole batch, and the model takes its part."""
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    tokens = (starts + torch.arange(LENGTH)) % VOCABULARY
    return {"input_ids": tokens, "labels": tokens}


def start_mesh(shape: list[int] | None) -> DeviceMesh:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    has_enough = torch.accelerator.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = accelerator.type if accelerator and has_enough else "cpu"
    dist.init_process_group(dist.get_default_backend_for_device(device))
    size = dist.get_world_size()
    if shape is None:
        shape = [2, size // 2] if size > 2 and size % 2 == 0 else [size]
    return init_device_mesh(device, tuple(shape))


def latest_checkpoint(folder: Path) -> Path | None:
    """PyTorch writes `.metadata` last, so a save that was cut short has none."""
    by_step = {
        int(name[1] or 0): metadata.parent
        for metadata in folder.glob("*/.metadata")
        if (name := re.fullmatch(r"checkpoint(?:-(\d+))?", metadata.parent.name))
    }
    return by_step[max(by_step)] if by_step else None


def find_plan(
    model: torch.nn.Module, mesh: DeviceMesh, server: str, path: Path
) -> shardplan.torch.ModelPlan:
    if path.exists():
        return shardplan.torch.load_plan(path)
    with shardplan.Client(server) as client:
        return shardplan.torch.plan(client, model, (), batch_for(0), mesh=mesh, training=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small Llama; start it with torchrun.")
    parser.add_argument("--server", default="localhost:50051", help="the planner's address")
    parser.add_argument("--mesh", type=int, nargs="+", help="the mesh's shape, such as 2 2")
    parser.add_argument("--steps", type=int, default=20, help="the step to stop at")
    parser.add_argument("--folder", type=Path, default=Path("run"), help="for plan and checkpoint")
    flags = parser.parse_args()
    plan_file, checkpoint = flags.folder / "plan.json", latest_checkpoint(flags.folder)

    mesh = start_mesh(flags.mesh)
    is_first = dist.get_rank() == 0

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    with torch.device("meta"):  # No process ever holds the whole model.
        model = LlamaForCausalLM(config)

    plan = find_plan(model, mesh, flags.server, plan_file)
    torch.manual_seed(0)
    model = shardplan.torch.parallelize(
        model,
        plan,
        mesh,
        checkpoint=checkpoint,
        checkpoint_key="model" if checkpoint else None,
        init=model._init_weights,
    )
    if is_first:
        print(f"{plan} on {mesh.device_type}")
        flags.folder.mkdir(parents=True, exist_ok=True)
        plan.save(plan_file)
        plan.write_html(flags.folder / "plan.html")

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    done = 0
    if checkpoint:
        state = {"optimizer": get_optimizer_state_dict(model, optimizer), "steps": 0}
        dcp.load(state, checkpoint_id=checkpoint)
        set_optimizer_state_dict(model, optimizer, state["optimizer"])
        done = state["steps"]

    for step in range(done, flags.steps):
        loss = model(**batch_for(step)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if is_first:
            print(f"step {step + 1}: loss {loss.item():.4f}")

    if flags.steps > done:
        state = {
            "model": model.state_dict(),
            "optimizer": get_optimizer_state_dict(model, optimizer),
            "steps": flags.steps,
        }
        # Never over an earlier one, which a crash would then destroy.
        dcp.save(state, checkpoint_id=flags.folder / f"checkpoint-{flags.steps}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
