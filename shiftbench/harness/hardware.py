"""Where and how a run computes, from the user's choices."""

import torch

from shiftbench.compute import Device, Tf32, resolve_device
from shiftbench.errors import InputError, unknown_name
from shiftbench.executors import Cluster, Executor, parse_executor
from shiftbench.traces import Numerics

PRECISIONS = ("float32", "bfloat16")


def choose_executor(
    text: str, device: Device, workers: int | None
) -> tuple[Executor, torch.device]:
    """With the device for this process, which on a login node may not be that of the jobs."""
    executor = parse_executor(text)
    if not isinstance(executor, Cluster):
        return executor, resolve_device(device)
    if workers == 0:
        raise InputError(f"workers = 0 runs jobs in this process, which conflicts with {text!r}.")
    if str(device) == "cuda":
        return executor.model_copy(update={"gpus": executor.gpus or 1}), resolve_device("auto")
    if str(device).startswith("cuda:") or (str(device) == "cpu" and executor.gpus):
        raise InputError(f"The device {str(device)!r} conflicts with {text!r}. Use auto or cuda.")
    return executor, resolve_device(device)


def choose_numerics(
    precision: str, tf32: bool | None, deterministic: bool, device: torch.device
) -> Numerics:
    if precision not in PRECISIONS:
        raise unknown_name("precision", precision, PRECISIONS)
    if device.type != "cuda" and (tf32 or not deterministic):
        option = "tf32" if tf32 else "no-deterministic"
        raise InputError(f"--{option} chooses GPU kernels, and these jobs run on a CPU.")
    default_tf32: Tf32 = "cudnn" if device.type == "cuda" else False
    return Numerics(
        precision=precision,
        tf32=default_tf32 if tf32 is None else tf32,
        deterministic=deterministic,
    )
