"""The main job: python -m pipelines.run +slice=v4-32"""

import os
import re
import sys
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from pipelines.config import Config
from pipelines.overrides import as_hydra_takes_them
from pipelines.runner import run_pipeline
from pipelines.validation import SPELLINGS, no_such_key
from tpu_ray.app import INTERRUPTED, Terminal, caught, records_folder
from tpu_ray.core import InputError, use_spellings

_HERE = Path(__file__).parent
# A wheel has it inside the package, and a checkout beside it.
_CONF = _HERE / "conf" if (_HERE / "conf" / "config.yaml").exists() else _HERE.parent / "conf"


def _as_input_error(error: Exception) -> InputError:
    if unknown := re.search(r"Could not override '([^']+)'\.\nTo append to your config", str(error)):
        return no_such_key(unknown[1])
    cause = f" {str(error.__cause__).splitlines()[0]}" if isinstance(error.__cause__, OmegaConfBaseException) else ""
    return InputError(str(error).partition("\nConfig search path")[0].strip() + cause)


def main() -> int:
    # Whatever a user's stage imports, the driver must not take the chips.
    os.environ["JAX_PLATFORMS"] = "cpu"
    # So that Hydra raises, and a bad config exits 2.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    use_spellings(SPELLINGS)
    sys.argv[1:] = as_hydra_takes_them(sys.argv[1:])
    ConfigStore.instance().store("schema", Config)
    OmegaConf.register_new_resolver("records_folder", lambda name: str(records_folder() / name), replace=True)
    terminal, exit_codes = Terminal(), [0]

    @hydra.main(str(_CONF), "config", version_base="1.3")
    def run(config: DictConfig) -> None:
        own = HydraConfig.get()
        if INTERRUPTED in exit_codes:
            return
        # A workload's module may sit beside its config.
        sys.path += [source.path for source in own.runtime.config_sources if source.provider == "command-line"]
        sweep_job = own.job.num if own.mode is RunMode.MULTIRUN else None
        if sweep_job is not None:
            terminal.say(f"Job {sweep_job + 1} of the sweep", "bold")
        overrides = [*own.overrides.task, *own.overrides.hydra]
        exit_codes.append(run_pipeline(config, Path(own.runtime.output_dir), overrides, terminal, sweep_job))

    with caught(terminal) as outcome:
        try:
            run()
        except (HydraException, OmegaConfBaseException, OSError, YAMLError) as error:
            raise _as_input_error(error) from None
    return max(outcome.exit_code, *exit_codes)


if __name__ == "__main__":
    sys.exit(main())
