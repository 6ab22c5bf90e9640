"""The self-test of the kernels that a model uses. `trial` runs it, in a process of its own.

That way a kernel that crashes or hangs still gives a report, and the GPU's memory all comes back.
"""

import hashlib
import pickle
import platform
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

from pelton_common.checkpoint import find_checkpoint
from pelton_common.errors import StartupError
from pelton_engine.options import EngineOptions

REFUSED = 3  # the trial's exit status if the model cannot start, for a reason that it printed

_TESTED_CARDS = ((9, 0),)  # compute capabilities that the project's own tests run on
_DRIVER = Path("/proc/driver/nvidia/version")
_LAST_LINES = 25  # of a crash


def check_new_card(options: EngineOptions) -> None:
    """Runs the self-test if the card is of an untested kind, and has not passed with this model."""
    if not options.self_test or options.device == "cpu" or not _has_untested_card():
        return
    setting = _describe_setting(options)
    if not _record(options, setting).exists():
        print("Testing the kernels on this GPU; later starts skip it.", file=sys.stderr, flush=True)
        run_self_test(options)


def run_self_test(options: EngineOptions) -> str:
    """Returns the report, or raises a StartupError that holds it."""
    setting = _describe_setting(options)
    command = [sys.executable, "-P", "-m", "pelton_engine.trial"]
    trial = subprocess.run(command, input=pickle.dumps(options), capture_output=True)
    lines = trial.stdout.decode().splitlines()
    if trial.returncode == REFUSED:
        raise StartupError("\n".join(lines))
    if trial.returncode:
        crash = trial.stderr.decode(errors="replace").splitlines()[-_LAST_LINES:]
        lines += [*crash, f"exit status {trial.returncode}"]
    report = "\n".join(f"  {line}" for line in [*setting, *lines])
    if trial.returncode:
        raise StartupError(
            "the kernels failed their self-test, so answers here may be wrong. Use --device cpu, "
            f"or --no-self-test to serve anyway. Please paste this into a bug report:\n{report}"
        )
    record = _record(options, setting)
    with suppress(OSError):  # the next start then tests again
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(report)
    return report


def _has_untested_card() -> bool:
    import torch

    return torch.cuda.is_available() and torch.cuda.get_device_capability() not in _TESTED_CARDS


def _describe_setting(options: EngineOptions) -> list[str]:
    """Compiles the kernels if need be, so that the user sees why the start is slow."""
    import torch

    from pelton_engine.runtime.device import as_startup_error, choose_device
    from pelton_kernels import build

    device, dtype = choose_device(options)
    with as_startup_error():
        library = build.build(device.type)
    if device.type == "cuda":
        card = torch.cuda.get_device_properties()
        driver = _DRIVER.read_text().splitlines()[0] if _DRIVER.exists() else "driver unknown"
        size = f"{card.major}.{card.minor}, {card.multi_processor_count} SMs"
        where = f"{card.name}, {size}, {driver}"
        kernels = "Hopper's" if build.builds_for_hopper() else "portable"
    else:
        where, kernels = f"cpu, {platform.machine()}", torch.backends.cpu.get_cpu_capability()
    formats = f"quantize={options.quantize}, kv_dtype={options.kv_dtype}"
    parts = f"adapters={bool(options.lora or options.max_loras)}"
    parts += f", language_model_only={options.language_model_only}"
    release = next((each.version for each in distributions(name="pelton")), "from source")
    return [
        f"model    {options.model}",
        f"options  {dtype}, {formats}, fp8_activations={options.fp8_activations}, {parts}",
        f"device   {where}",
        f"kernels  {library.stem}, {kernels}",
        f"release  pelton {release}, torch {torch.__version__}",
    ]


def _record(options: EngineOptions, setting: list[str]) -> Path:
    """The file whose presence says that this model has passed in this setting."""
    from pelton_kernels.build import cache_folders

    config = (find_checkpoint(options.model) / "config.json").read_bytes()
    digest = hashlib.sha256("\n".join(setting).encode() + config).hexdigest()[:16]
    return cache_folders()[0] / "self-tests" / f"{digest}.txt"
