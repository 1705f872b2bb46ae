"""Serves a registered model: python -m pipelines.serve models:/jax_lm/1"""

import json
import os
import shlex
import signal
import time
from dataclasses import asdict
from typing import Annotated, Any

import typer

from pipelines.serving.endpoint import build_app, serve
from pipelines.serving.hosted import SLICE_BUSY_S
from pipelines.serving.lease import Lease
from pipelines.serving.source import ModelSource
from pipelines.serving.vllm_config import vllm_config as config_for_vllm
from tpu_ray.app import SliceOptions, Terminal, caught, model_name
from tpu_ray.core import OPTION_SPELLINGS, use_spellings

__all__ = ["build_app", "serve"]

_POLL_S = 1
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@_app.command()
def _main(
    model: Annotated[str, typer.Argument(help="models:/NAME/VERSION, models:/NAME@ALIAS, or a model's folder.")],
    tracking_uri: Annotated[str | None, typer.Option(help="Default: MLFLOW_TRACKING_URI, else ./mlflow.db.")] = None,
    slice: Annotated[str | None, typer.Option(help="Shards the model over a slice. Default: the CPU.")] = None,
    cluster: Annotated[str, typer.Option(help="auto, emulate, or a Ray cluster's address.")] = "auto",
    host: Annotated[str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8000, or a running Serve's. 0 takes a free one.")] = None,
    route: Annotated[str | None, typer.Option(help="The URL's path. Default: /NAME.")] = None,
    env: Annotated[list[str] | None, typer.Option(help="NAME=VALUE, for the slice's runtimes.")] = None,
    skip_check: Annotated[list[str] | None, typer.Option(help="A check of the slice to leave out.")] = None,
    timeout: Annotated[list[str] | None, typer.Option(help="NAME=SECONDS, a deadline of the slice's gang.")] = None,
    vllm_config: Annotated[
        bool,
        typer.Option("--vllm-config", help="Prints the config that would serve it with vLLM on --slice, and ends."),
    ] = False,
) -> None:
    """Serves a model with Ray Serve until Ctrl-C."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _stop)
    terminal = Terminal()
    if vllm_config:
        with caught(terminal) as outcome:
            print(config_for_vllm(ModelSource(model, tracking_uri, slice)), end="")
        raise typer.Exit(outcome.exit_code)
    with (
        caught(terminal) as outcome,
        serve(
            model,
            tracking_uri=tracking_uri,
            slice=slice,
            cluster=cluster,
            host=host,
            port=port,
            route=route,
            **_gang_options(SliceOptions(slice or "", cluster, "jax", env, None, skip_check, timeout)),
        ) as endpoint,
    ):
        terminal.say(f"Serving {model} at {endpoint.url} until Ctrl-C. Try:", "bold")
        terminal.say("  " + shlex.join(["curl", endpoint.url, "-d", json.dumps({"prompt": "import "})]))
        base_url = f"{endpoint.url.rstrip('/')}/v1"
        terminal.say(f'  openai.OpenAI(base_url="{base_url}", api_key="none"), with model="{model_name(model)}"')
        if slice:
            terminal.say(
                "With --vllm-config, this command prints a config for vLLM on that slice, which has not been run."
            )
        _follow(endpoint.name, endpoint._lease, terminal)
    raise typer.Exit(outcome.exit_code)


def _gang_options(given: SliceOptions) -> dict[str, Any]:
    if not given.slice_name:
        return {"env": given.env, "skip_checks": given.skip_checks, "timeouts": given.timeouts}
    spec = given.spec(slice_busy_s=SLICE_BUSY_S)
    return {"env": spec.env, "skip_checks": spec.skip_checks, "timeouts": asdict(spec.timeouts)}


def _stop(*_: object) -> None:
    raise KeyboardInterrupt


def _follow(name: str, lease: Lease, terminal: Terminal) -> None:
    from pipelines.serving.application import state

    was_running, shown = True, ""
    while (now := state(name)) not in (None, "DELETING"):
        if (now == "RUNNING") != was_running:
            was_running, shown = not was_running, ""
            terminal.say("The model answers again." if was_running else "The replica failed. Serve is replacing it.")
        if (failure := lease.take_failure()) and str(failure) != shown:
            shown = str(failure)
            terminal.fail(f"A new replica could not start. Requests wait while Serve tries again.\n{shown}")
        time.sleep(_POLL_S)
    terminal.say(f"The application {name} was deleted from Serve.")


if __name__ == "__main__":
    use_spellings(OPTION_SPELLINGS)
    _app(prog_name="python -m pipelines.serve")
