"""Where `cleave train` gets its schema: from the data, or from a run that it goes on from."""

import argparse
import json
import time
from typing import Any

import cleave
from cleave import _core
from cleave.cli import _catalog
from cleave.cli._arguments import given
from cleave.cli._data import READING, ROLES
from cleave.cli._run_folder import RunFolder

_ROLE_OF_OPTION = {
    "categorical": "categorical",
    "numeric": "numeric",
    "lists": "list",
    "ignore": "ignored",
}


def has_role(schema: cleave.Schema, option: str, value: Any) -> bool:
    """Whether the schema is as this option would have it."""
    if option == "label":
        return schema.labels == ((value,) if isinstance(value, str) else tuple(value))
    if option == "task":
        return bool(value == schema.task) and len(schema.labels) == 1
    if option not in _ROLE_OF_OPTION:
        return False
    columns = json.loads(schema.to_json())["columns"]
    names = [each["name"] for each in columns if each["role"] == _ROLE_OF_OPTION[option]]
    return set(map(_core.column_key, value)) <= set(map(_core.column_key, names))


def _new_roles(args: argparse.Namespace, run: RunFolder) -> dict[str, Any]:
    held = run.read_settings()
    return {
        option: value for option, value in given(args, ROLES).items() if held.get(option) != value
    }


def _held_by(folder: RunFolder, args: argparse.Namespace) -> cleave.Schema | None:
    """Unless the options give the columns other roles."""
    saved = folder.read_schema()
    agrees = all(has_role(saved, *each) for each in _new_roles(args, folder).items())
    return saved if agrees else None


def choose_once(
    args: argparse.Namespace, folder: RunFolder, origin: RunFolder | None, cluster: cleave.Cluster
) -> cleave.Schema:
    """Trainer 0's, since trainers that each looked at a moving stream would each infer another."""
    began = reported = time.monotonic()
    while not (folder.schema.exists() and (schema := _held_by(folder, args))):
        if cluster.rank == 0:
            return choose(args, folder, origin)
        waited = time.monotonic() - began
        wait = f"waited {waited:.0f} s for trainer 0 to write {folder.schema}"
        if waited > cluster.timeout_seconds:
            raise cleave.Error(f"it has {wait}")
        if time.monotonic() > reported + cluster.stall_seconds:
            reported = time.monotonic()
            _core.warn(f"trainer {cluster.rank} has {wait}")
        time.sleep(0.1)
    return schema


def choose(
    args: argparse.Namespace, folder: RunFolder | None, origin: RunFolder | None
) -> cleave.Schema:
    if folder and folder.job.exists() and folder.has_checkpoint():
        # Its roles were inferred by other rules or from other events, and it goes on with them.
        saved = _held_by(folder, args)
        if saved and (args.follow or json.loads(saved.to_json())["version"] == 1):
            return saved
    if not origin:
        options = given(args, (*READING, *ROLES, "follow"))
        if named := list(given(args, ["user", "item"]).values()):
            options["categorical"] = [*options.get("categorical", ()), *named]
        schema = cleave.Schema.infer(args.data, needs_label=args.model != "two_tower", **options)
        return _catalog.arranged(schema, args) if args.model in _catalog.RETRIEVERS else schema
    options = given(args, (*READING, "follow")) | _new_roles(args, origin)
    if isinstance(scaling := origin.read_settings().get("scaling"), str):
        options.setdefault("scaling", scaling)
    return origin.read_schema().grown(args.data, **options)
