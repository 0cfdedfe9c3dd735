"""``dynaxla ops``."""

import importlib
import runpy
import sys

import click

from dynaxla.cli.output import Failure, json_option, print_json, say, table


def _import(module: str) -> None:
    # `python` would search the current folder; an installed command does not.
    sys.path.insert(0, "")
    try:
        if module.endswith(".py"):
            runpy.run_path(module)
        else:
            importlib.import_module(module)
    except Exception as error:
        raise Failure(f"cannot import {module}: {error}") from None
    finally:
        sys.path.remove("")


@click.command()
@click.argument("name", required=False)
@click.option(
    "--import",
    "modules",
    multiple=True,
    metavar="MODULE",
    help="First import this module or .py file, for the ops and rules that it registers.",
)
@json_option
def ops(name: str | None, modules: tuple[str, ...], as_json: bool) -> None:
    """Say whether an op is lowered, decomposed or left to ATen.

    NAME is such as softmax, torch.cumsum or aten.add.Tensor. Without it, list every op that has a
    rule or a decomposition. A rule may still decline a call; dynaxla.explain shows that.
    """
    from dynaxla.diagnostics import op_support

    for module in modules:
        _import(module)
    try:
        found = op_support.look_up(name) if name else op_support.everything_supported()
    except LookupError as error:
        raise Failure(str(error)) from None
    if as_json:
        print_json(found)
        return
    table(["op", "status", "how"], [[each.op, each.status, each.how] for each in found])
    if not name:
        lowered = sum(each.status == "lowered" for each in found)
        say(f"{lowered} lowered, {len(found) - lowered} decomposed; name an op to ask about others")
