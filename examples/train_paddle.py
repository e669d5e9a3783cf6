"""Trains an MLP and a small transformer on four CPU processes, each beside an uncut copy.

    python -m paddle.distributed.launch --nproc_per_node=4 --host=127.0.0.1 examples/train_paddle.py

It writes each plan's report to the current folder.
"""

import argparse
import copy
import math

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import nn

import shardplan
import shardplan.paddle


class Mlp(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(256, 1024), nn.Linear(1024, 256)

    def forward(self, x, target):
        return F.mse_loss(self.down(F.gelu(self.up(x))), target)

    @staticmethod
    def batch():
        return paddle.randn([64, 256]), paddle.randn([64, 256])


class Transformer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(512, 128), nn.Linear(128, 512)
        block = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, activation="gelu")
        self.encoder = nn.TransformerEncoder(block, 2)

    def forward(self, ids):
        length = ids.shape[1] - 1
        causal = paddle.triu(paddle.full([length, length], -math.inf), 1)
        logits = self.head(self.encoder(self.embed(ids[:, :-1]), causal))
        return F.cross_entropy(logits, ids[:, 1:])

    @staticmethod
    def batch():
        return (paddle.randint(512, shape=[8, 33]),)


def train(client, model, mesh, memory_bytes):
    alone, name = copy.deepcopy(model), type(model).__name__
    plan = shardplan.paddle.plan(
        client,
        model,
        model.batch(),
        mesh=mesh,
        training=True,
        cluster={"memory_bytes": memory_bytes},
    )
    shardplan.paddle.parallelize(model, plan, mesh)
    held = sum(math.prod(x._local_shape) for x in model.parameters())
    print(plan)
    print(f"Each process holds {held} of {sum(x.size for x in alone.parameters())} parameters.")
    if dist.get_rank() == 0:
        plan.write_html(f"{name}.html")

    optimizers = [paddle.optimizer.AdamW(1e-3, parameters=x.parameters()) for x in (model, alone)]
    for step in range(3):
        batch = model.batch()
        loss, expected = model(*batch), alone(*batch)
        loss.backward()
        expected.backward()
        pairs = zip(model.parameters(), alone.parameters(), strict=True)
        difference = max(abs(x.grad.numpy() - y.grad.numpy()).max() for x, y in pairs)
        print(
            f"{name} step {step}: loss {loss.item():.6f}, alone {expected.item():.6f}; "
            f"gradients differ by {difference:.1e}"
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="of a running server")
    address = parser.parse_args().address
    dist.init_parallel_env()
    paddle.seed(0)  # Every process must draw the same batches.
    mesh = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "tp"])
    with shardplan.Client(address) as client:
        # Neither model fits its budget uncut.
        train(client, Mlp(), mesh, memory_bytes=4_000_000)
        train(client, Transformer(), mesh, memory_bytes=6_000_000)


if __name__ == "__main__":
    main()
