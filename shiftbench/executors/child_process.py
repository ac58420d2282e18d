"""Calling a function in a process of its own, in which no user's agent has run."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

import cloudpickle
import torch
from loky import BrokenProcessPool, ProcessPoolExecutor
from loky.backend import get_context
from loky.backend.utils import kill_process_tree

from shiftbench.executors.executor import WORKER_ENVIRONMENT
from shiftbench.executors.local import NO_RESTARTS, watch_parent

HELPER_IDLE_SECONDS = 60
EXIT_SECONDS = 1
"""How long a child may take to exit, for example because of a thread that it left running."""
PR_SET_PDEATHSIG = 1
"""From <linux/prctl.h>."""

_has_computed = False


class ProcessDiedError(Exception):
    """The process ended without a result."""


class ProcessTimeoutError(Exception):
    """The process was killed after `timeout` seconds."""


def call_in_worker[R](function: Callable[[], R]) -> R:
    """Call shipped code in this long-lived worker, and remember that for `call_in_child`."""
    global _has_computed
    _has_computed = True
    return function()


def call_in_child[R](function: Callable[[], R], timeout: float | None = None) -> R:
    """Call `function` in a child of this worker, which on Linux is a fork with its imports."""
    if sys.platform != "linux":
        return _call_in_process(get_context("loky"), function, timeout)
    if not torch.cuda.device_count():
        import_module("torch._dynamo")  # every optimizer imports it, which takes over a second
    elif _has_computed or torch.cuda.is_initialized():
        # Neither CUDA nor autograd's device threads survive a fork.
        return call_in_helper(partial(call_in_child, function, timeout))
    return _call_in_process(multiprocessing.get_context("fork"), function, timeout)


def call_in_helper[R](function: Callable[[], R]) -> R:
    """Call `function` in a spawned worker that successive calls share, with this environment."""
    environment = dict(os.environ) | WORKER_ENVIRONMENT | NO_RESTARTS
    future = None
    try:
        future = _start_helper().submit(_call_with_environment, function, environment)
        return future.result()
    except BrokenProcessPool as error:
        stop_helper()
        raise ProcessDiedError(" ".join(str(error).split())) from None
    finally:
        if future and not future.done():
            stop_helper()


def stop_helper() -> None:
    if _start_helper.cache_info().currsize:
        _start_helper().shutdown(kill_workers=True)
        _start_helper.cache_clear()


@cache
def _start_helper() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(
        1,
        timeout=HELPER_IDLE_SECONDS,
        env=WORKER_ENVIRONMENT | NO_RESTARTS,
        initializer=watch_parent,
        initargs=(os.getpid(), None),
    )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_helper.cache_clear)


def _call_with_environment[R](function: Callable[[], R], environment: dict[str, str]) -> R:
    os.environ.clear()
    os.environ.update(environment)
    return function()


def _call_in_process[R](context: Any, function: Callable[[], R], timeout: float | None) -> R:
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(function, sender, os.getpid()))
    with warnings.catch_warnings():
        # The worker's other threads only poll, and hold no lock that a job takes.
        warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
        process.start()
    sender.close()
    try:
        receiver.recv_bytes()  # the timeout does not cover the start of the interpreter
        if not receiver.poll(timeout):
            raise ProcessTimeoutError
        result, error = pickle.loads(receiver.recv_bytes())
    except EOFError:
        process.join()
        code = process.exitcode
        cause = f"signal {-code}" if code < 0 else f"exit code {code}"
        raise ProcessDiedError(f"The process was terminated with {cause}.") from None
    finally:
        receiver.close()
        process.join(EXIT_SECONDS)
        if process.is_alive():
            kill_process_tree(process)
    if error:
        raise error
    return result


def _send_result(function: Callable[[], Any], sender: Any, parent_id: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        watch_parent(parent_id, None)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sender.send_bytes(b"started")
    message: tuple[Any, Exception | None]
    try:
        message = function(), None
    except Exception as error:
        message = None, error
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    sender.send_bytes(cloudpickle.dumps(message))
