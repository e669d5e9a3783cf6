"""Puts a plan or a job into the report's template, as client/cli/plan_html.cc does too.

page.html takes the style sheets and the scripts of this folder, each joined in the order of their
names, and the data. All else happens in the browser.
"""

import base64
import copy
import gzip
import hashlib
import json
import math
import string
from collections.abc import Iterable
from importlib import resources

from google.protobuf import json_format
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Value

from shardplan import _encode
from shardplan.placement import Mesh
from shardplan.v1.graph_pb2 import PlanGraphResponse
from shardplan.v1.job_pb2 import PlanJobRequest, PlanJobResponse


def render(mesh: Mesh, memory_budget_bytes: int, plan: PlanGraphResponse) -> str:
    """The page about a plan."""
    plan = copy.deepcopy(plan)
    for part in plan, *(stage.plan for stage in plan.pipeline.stages):
        for planned in part.nodes:
            _spell_out_non_finite(planned.node.attrs.fields.values())
    data = {
        "process_mesh": _fields(_encode.process_mesh(mesh)),
        "memory_budget_bytes": memory_budget_bytes,
        "plan": _fields(plan),
    }
    return _page(data)


def render_job(request: PlanJobRequest, job: PlanJobResponse) -> str:
    """The page about a job."""
    request, job = copy.deepcopy(request), copy.deepcopy(job)
    # These are large, and the page shows none of them.
    request.ClearField("model")
    for candidate in job.candidates:
        candidate.ClearField("request")
    if job.HasField("free_plan"):
        job.free_plan.ClearField("request")
    return _page({"request": _fields(request), "job": _fields(job)})


def _page(data: object) -> str:
    text = json.dumps(data, separators=(",", ":"))
    style, script = _joined(".css"), _joined(".js")
    return string.Template(_joined(".html")).substitute(
        style=style,
        style_hash=_base64(hashlib.sha256(style.encode()).digest()),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        # In base64, no name can be taken for markup.
        data=_base64(gzip.compress(text.encode(), compresslevel=9, mtime=0)),
    )


def _spell_out_non_finite(attrs: Iterable[Value]) -> None:
    """A message may hold an infinity as a number, but JSON cannot."""
    for attr in attrs:
        if not math.isfinite(attr.number_value):
            attr.string_value = str(attr.number_value)
        _spell_out_non_finite([*attr.list_value.values, *attr.struct_value.fields.values()])


def _fields(message: Message) -> object:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _joined(suffix: str) -> str:
    files = sorted(resources.files(__name__).iterdir(), key=lambda file: file.name)
    return "".join(file.read_text("utf-8") for file in files if file.name.endswith(suffix))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
