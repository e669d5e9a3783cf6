"""Wrote the files of this folder, with the package and the server of release 0.1.0.

They stand for what users have stored, so a change that breaks them must not write them anew.

    mkdir old && git archive 380cef9 client/python | tar -x -C old
    PYTHONPATH=old/client/python SHARDPLAN_SERVER=... python -m tests.client.bridge.release.write
"""

import gzip
import json
import os
import shutil
import tempfile
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import shardplan
from tests.client.bridge.pool import Pool
from tests.client.bridge.release import models
from tests.client.bridge.training import adamw, parallel_model, plan_of
from tests.support.server_process import running_server

FOLDER = Path(__file__).parent


def save_checkpoint(plan, folder):
    os.chdir(folder)  # A checkpoint records the path that it was given.
    model = parallel_model(models.CASES["transformer"], plan)
    optimizer = adamw(model)
    models.train_steps(model, "transformer", range(models.SAVED_STEPS), optimizer)
    state = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.save(state, checkpoint_id="checkpoint")
    return models.dropout_seeds(model)


def main():
    with running_server() as address, shardplan.Client(address) as client:
        plans = {
            name: plan_of(client, case, (2, 2), **models.OPTIONS[name])
            for name, case in models.CASES.items()
        }
    with tempfile.TemporaryDirectory() as folder:
        for name, plan in plans.items():
            plan.save(path := Path(folder, "plan.json"))
            assert json.loads(path.read_text())["version"] == 1, "this is not the release's package"
            (FOLDER / f"{name}.json.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
        pool = Pool()
        seeds = pool.run(save_checkpoint, plans["transformer"], folder)
        pool.close()
        shutil.make_archive(FOLDER / "checkpoint", "gztar", folder, "checkpoint")
    (FOLDER / "dropout_seeds.json").write_text(json.dumps(seeds) + "\n")


if __name__ == "__main__":
    main()
