"""The commands' arguments. Each imports its work only when it runs, so that --help loads no Ray."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from tpu_ray.cli.options import SliceOptions
from tpu_ray.core.settings import OPTION_SPELLINGS, use_spellings

app = typer.Typer(
    help="Makes a multi-host TPU slice behave like one machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Slice = Annotated[str, typer.Option("--slice", metavar="NAME", help="Such as v4-32.")]
Cluster = Annotated[
    str,
    typer.Option(
        metavar="auto|emulate|ADDRESS",
        help="auto takes RAY_ADDRESS or a running Ray, and emulates only if there is neither that nor a TPU.",
    ),
]
Framework = Annotated[str, typer.Option(metavar="NAME", help="jax or torch_xla.")]
Env = Annotated[list[str] | None, typer.Option(metavar="K=V", help="A variable for the runtimes. Repeatable.")]
Python = Annotated[str | None, typer.Option(metavar="PATH", help="The runtimes' Python, on the hosts.")]
Skip = Annotated[list[str] | None, typer.Option("--skip-check", metavar="NAME", help="Turns a check off. Repeatable.")]
Timeout = Annotated[list[str] | None, typer.Option(metavar="NAME=SECONDS", help="Changes a deadline. Repeatable.")]
NumSlices = Annotated[int, typer.Option(metavar="N", min=1, help="Takes this many slices as one machine.")]
Json = Annotated[bool, typer.Option("--json", help="One JSON object on standard output.")]
Address = Annotated[str | None, typer.Option(metavar="URL", help="A dashboard. By default, that of `emulate` or `up`.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Shows the output until the job ends.")]

Tpu = Annotated[str | None, typer.Argument(metavar="[NAME]", help="A TPU or a queued resource, reached by gcloud.")]
Zone = Annotated[str | None, typer.Option("--zone", metavar="ZONE", help="The TPU's zone.")]
Project = Annotated[str | None, typer.Option("--project", metavar="ID", help="By default, gcloud's own.")]
Hosts = Annotated[str | None, typer.Option(metavar="A,B,...", help="In place of NAME: plain SSH, with the head first.")]
StepTimeout = Annotated[float, typer.Option(metavar="SECONDS", min=1, max=86400, help="For each step on the hosts.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Prints the commands, and reaches no host.")]


@app.command()
def status(cluster: Cluster = "auto", as_json: Json = False) -> None:
    """The cluster's slices: free, busy (and who has it) or incomplete (and which host is missing)."""
    from tpu_ray.cli.inspect import show_status

    raise typer.Exit(show_status(cluster, as_json))


@app.command()
def doctor(
    slice_name: Slice,
    cluster: Cluster = "auto",
    framework: Framework = "jax",
    env: Env = None,
    python: Python = None,
    skip_check: Skip = None,
    timeout: Timeout = None,
    as_json: Json = False,
    num_slices: NumSlices = 1,
) -> None:
    """Preflight, init and one collective on every host."""
    from tpu_ray.cli.inspect import run_doctor

    options = SliceOptions(slice_name, cluster, framework, env, python, skip_check, timeout, num_slices)
    raise typer.Exit(run_doctor(options, as_json))


@app.command()
def memory(
    slice_name: Slice,
    probe: Annotated[str, typer.Option(metavar="SIZE", help="Allocates this much on every device, as in 64MiB.")] = "0",
    cluster: Cluster = "auto",
    framework: Framework = "jax",
    env: Env = None,
    python: Python = None,
    skip_check: Skip = None,
    timeout: Timeout = None,
    as_json: Json = False,
    num_slices: NumSlices = 1,
) -> None:
    """Memory per device, and totals."""
    from tpu_ray.cli.inspect import show_memory

    options = SliceOptions(slice_name, cluster, framework, env, python, skip_check, timeout, num_slices)
    raise typer.Exit(show_memory(options, probe, as_json))


# All that follows the script's name is the script's.
@app.command("exec", context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def execute(
    slice_name: Slice,
    program: Annotated[list[str], typer.Argument(metavar="SCRIPT | -m MODULE | -c CODE [ARGS]...")],
    cluster: Cluster = "auto",
    framework: Annotated[str | None, typer.Option(metavar="NAME", help="By default, as the script imports.")] = None,
    env: Env = None,
    python: Python = None,
    skip_check: Skip = None,
    timeout: Timeout = None,
    stall_timeout: Annotated[float | None, typer.Option(metavar="SECONDS", min=0, help="For tpu_ray.report.")] = None,
    tracking_uri: Annotated[str | None, typer.Option(metavar="URI", help="MLflow, for tpu_ray.report.")] = None,
    max_restarts: Annotated[int, typer.Option(metavar="N", min=0, help="For scripts that keep checkpoints.")] = 0,
    run_dir: Annotated[Path | None, typer.Option(metavar="FOLDER", help="By default, below outputs/.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Shows XLA's own log lines too.")] = False,
    num_slices: NumSlices = 1,
    working_dir: Annotated[Path | None, typer.Option(metavar="FOLDER", help="By default, the git root.")] = None,
    experiment: Annotated[str | None, typer.Option(metavar="NAME", help="MLflow's. By default, tpu_ray.")] = None,
    run_name: Annotated[str | None, typer.Option(metavar="NAME", help="MLflow's. By default, the script.")] = None,
    launch: Annotated[
        bool, typer.Option("--launch", help="Once for each chip, as Trainer and accelerate need.")
    ] = False,
) -> None:
    """An unmodified script on every host, with one log."""
    from tpu_ray.cli.execute import ScriptOptions, run_script

    timeouts = [*(timeout or []), *([] if stall_timeout is None else [f"stall_s={stall_timeout}"])]
    options = SliceOptions(slice_name, cluster, framework, env, python, skip_check, timeouts, num_slices)
    own = ScriptOptions(working_dir, max_restarts, run_dir, verbose, tracking_uri, experiment, run_name, launch)
    raise typer.Exit(run_script(options, program, own))


@app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def submit(
    context: typer.Context,
    words: Annotated[
        list[str], typer.Argument(metavar="OVERRIDES... | --slice NAME [exec's options] SCRIPT [ARGS]...")
    ],
    address: Address = None,
    working_dir: Annotated[Path | None, typer.Option(metavar="FOLDER", help="By default, the git root.")] = None,
    save_time: Annotated[float, typer.Option(metavar="SECONDS", min=0, max=86400, help="After `cancel`.")] = 180,
    follow: Follow = False,
) -> None:
    """Runs the pipeline or a script on the cluster, and returns. These options come first."""
    from tpu_ray.cli.jobs import submit_job

    is_script = any(word.partition("=")[0] == "--slice" for word in words)
    execute = context.find_root().command.commands["exec"]  # type: ignore[attr-defined]
    as_script = execute.make_context("tpu-ray submit", list(words)).params if is_script else None
    raise typer.Exit(submit_job(words, as_script, address, working_dir, save_time, follow))


@app.command()
def jobs(address: Address = None, as_json: Json = False) -> None:
    """The cluster's submitted jobs, and which of them wait for a slice."""
    from tpu_ray.cli.jobs import list_jobs

    raise typer.Exit(list_jobs(address, as_json))


@app.command()
def logs(
    job: Annotated[str | None, typer.Argument(metavar="[JOB]", help="By default, the newest.")] = None,
    address: Address = None,
    follow: Follow = False,
) -> None:
    """A submitted job's output."""
    from tpu_ray.cli.jobs import show_logs

    raise typer.Exit(show_logs(job, address, follow))


@app.command()
def cancel(job: Annotated[str, typer.Argument(metavar="JOB")], address: Address = None) -> None:
    """Has a submitted job save and stop, and waits for that."""
    from tpu_ray.cli.jobs import cancel_job

    raise typer.Exit(cancel_job(job, address))


@app.command()
def fetch(
    folder: Annotated[Path, typer.Argument(metavar="RUN_FOLDER")],
    host: Annotated[list[int] | None, typer.Option(metavar="RANK", help="Only this host's. Repeatable.")] = None,
    cluster: Cluster = "auto",
) -> None:
    """Gets the large results that a script has left on its hosts."""
    from tpu_ray.cli.fetch import fetch_results

    raise typer.Exit(fetch_results(folder, cluster, host))


@app.command()
def explain(
    file: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Logs, archives or folders of one job. By default, standard input."),
    ] = None,
    as_json: Json = False,
) -> None:
    """The cause and fix for a log from any TPU job. Needs no cluster."""
    from tpu_ray.cli.explain import explain_log

    raise typer.Exit(explain_log(file or ["-"], as_json))


@app.command()
def emulate(
    slice_name: Annotated[str, typer.Argument(metavar="SLICE", help="Such as v4-32.")],
    num_slices: Annotated[int, typer.Option(metavar="N")] = 1,
) -> None:
    """An emulated pod that stays up until Ctrl-C. Other commands find it by themselves."""
    from tpu_ray.cli.emulate import keep_pod_up

    raise typer.Exit(keep_pod_up(slice_name, num_slices))


@app.command()
def sync(
    folder: Annotated[Path, typer.Argument(metavar="RUN_FOLDER")],
    tracking_uri: Annotated[str | None, typer.Option(metavar="URI", help="By default, the run's own.")] = None,
) -> None:
    """Delivers to MLflow what a run could not."""
    from tpu_ray.cli.sync import sync_run

    raise typer.Exit(sync_run(folder, tracking_uri))


@app.command()
def up(
    name: Tpu = None,
    zone: Zone = None,
    project: Project = None,
    hosts: Hosts = None,
    requirements: Annotated[Path | None, typer.Option(metavar="FILE", help="More packages, in pip's format.")] = None,
    framework: Framework = "jax",
    force: Annotated[bool, typer.Option("--force", help="Updates the hosts even if that ends a job.")] = False,
    step_timeout: StepTimeout = 1800,
    dry_run: DryRun = False,
) -> None:
    """Installs this tpu_ray on a pod's VMs, starts Ray and runs the doctor. Safe to repeat."""
    from tpu_ray.cli.up import pod_up
    from tpu_ray.deploy.pod_options import PodOptions

    options = PodOptions(name, zone, project, hosts, step_timeout)
    raise typer.Exit(pod_up(options, framework, requirements, force, dry_run))


@app.command()
def down(
    name: Tpu = None,
    zone: Zone = None,
    project: Project = None,
    hosts: Hosts = None,
    step_timeout: StepTimeout = 1800,
    dry_run: DryRun = False,
) -> None:
    """Undoes `up`: stops its Ray, with any job on it, and removes its files. The VMs stay."""
    from tpu_ray.cli.up import pod_down
    from tpu_ray.deploy.pod_options import PodOptions

    raise typer.Exit(pod_down(PodOptions(name, zone, project, hosts, step_timeout), dry_run))


@app.command()
def manifest(
    slice_name: Annotated[str, typer.Argument(metavar="SLICE", help="Such as v4-32.")],
    image: Annotated[str, typer.Option("--image", metavar="IMAGE", help="A container image that has tpu_ray.")],
    worker_group: Annotated[bool, typer.Option("--worker-group", help="Only the entry for workerGroupSpecs.")] = False,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="The cluster's, or the group's.")] = None,
    topology: Annotated[str | None, typer.Option(metavar="AxBxC", help="If the node pool's is unusual.")] = None,
    max_slices: Annotated[int | None, typer.Option(metavar="N", min=1, help="Autoscale from no slice to N.")] = None,
    volume: Annotated[str | None, typer.Option(metavar="CLAIM", help="A PersistentVolumeClaim for the runs.")] = None,
) -> None:
    """A KubeRay RayCluster for GKE."""
    from tpu_ray.cli.manifest import print_manifest

    raise typer.Exit(print_manifest(slice_name, image, name, topology, worker_group, max_slices, volume))


def main() -> None:
    # Whatever the driver happens to import, it must not take the chips.
    os.environ["JAX_PLATFORMS"] = "cpu"
    use_spellings(OPTION_SPELLINGS)
    app(sys.argv[1:], prog_name="tpu-ray")
