"""What programs can be written against, as lines. A release may add lines, and never takes one away."""

import inspect
from dataclasses import fields, is_dataclass


def _callable(name, function):
    """The last line changes if an argument that callers must give is added."""
    parameters = inspect.signature(function).parameters.values()
    for position, parameter in enumerate(parameters):
        place = "by keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"at {position}"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"python {name}: {parameter.name}{default}, {place}"
    yield f"python {name} requires {[own.name for own in parameters if own.default is own.empty]}"


def _python(name, value):
    if not inspect.isclass(value):
        yield from _callable(name, value)
        return
    yield from (f"python {name}.{field.name}" for field in (fields(value) if is_dataclass(value) else ()))
    for member, own in vars(value).items():
        if not member.startswith("_"):
            yield from _callable(f"{name}.{member}", own) if inspect.isfunction(own) else [f"python {name}.{member}"]


def _keys(section, prefix=""):
    for field in fields(section):
        value = getattr(section, field.name)
        yield from _keys(value, f"{field.name}.") if is_dataclass(value) else [f"key {prefix}{field.name} = {value!r}"]


def public_surface():
    from typer.main import get_command

    import tpu_ray
    from pipelines.config import Config
    from pipelines.job import Job
    from pipelines.serve import serve
    from tpu_ray.cli.main import app
    from tpu_ray.core.errors import Cause, Diagnosis
    from tpu_ray.core.timeouts import Timeouts
    from tpu_ray.emulator.pod import Pod
    from tpu_ray.gang.calls import PendingCall
    from tpu_ray.gang.gang import Gang
    from tpu_ray.gang.spec import CHECK_NAMES
    from tpu_ray.runtime.context import Host

    named = {name: getattr(tpu_ray, name) for name in tpu_ray.__all__}
    given = {"gang": Gang, "call": PendingCall, "pod": Pod, "host": Host, "diagnosis": Diagnosis, "serve": serve}
    lines = {line for name, value in (named | given).items() for line in _python(name, value)}
    lines -= {line for line in lines if line.startswith(("python diagnosis.shown", "python diagnosis.headline"))}
    lines |= {f"python job.{name}" for name in ("gang", "config", "folder") if hasattr(Job, name)}
    lines |= {*_callable("job.say", Job.say), *_callable("job.log_metrics", Job.log_metrics), *_keys(Config())}
    for name, command in get_command(app).commands.items():
        lines |= {f"tpu-ray {name} {flag}" for parameter in command.params for flag in parameter.opts}
        lines.add(f"tpu-ray {name} requires {[parameter.name for parameter in command.params if parameter.required]}")
    lines |= {f"cause {cause}" for cause in Cause} | {f"check {name}" for name in CHECK_NAMES}
    return lines | {f"timeout {field.name} = {field.default}" for field in fields(Timeouts)}
