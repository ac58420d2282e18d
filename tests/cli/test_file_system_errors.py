"""Each file system condition gives one message, and a complete cache needs no write access."""

import errno
import hashlib
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from jinja2 import DictLoader
from PIL import Image
from safetensors.torch import save_file

import shiftbench as sb
from shiftbench import scaffold
from shiftbench.cli import main
from shiftbench.data import fetch_file
from shiftbench.errors import StorageError
from shiftbench.files import replacing

resource = pytest.importorskip("resource", reason="uses POSIX permissions and limits")

NOBODY_UID = 65534
NON_UTF8_NAME = os.fsdecode(b"caf\xe9")
INIT = "init photos --model resnet10 --size 16"


@pytest.fixture(autouse=True)
def _working_directory(monkeypatch):
    """Unlike `tmp_path`, this directory can be entered by other users."""
    with TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        monkeypatch.chdir(directory)
        monkeypatch.setenv("SHIFTBENCH_DATA", str(Path("data").absolute()))
        for index in range(20):
            Path(f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
            Image.new("L", (16, 16), index).save(f"photos/{index % 2}/{index}.png")
        yield
        monkeypatch.undo()


@contextmanager
def deny_writes():
    """Make the working directory read-only. Root ignores permissions, so it also changes user."""
    paths, uid = [Path(), *Path().rglob("*")], os.geteuid()
    for path in paths:
        path.chmod(0o555)
    os.seteuid(uid or NOBODY_UID)
    try:
        yield
    finally:
        os.seteuid(uid)
        for path in paths:
            path.chmod(0o755)


@pytest.fixture
def run_cli(monkeypatch, capsys):
    def run_cli(command):
        monkeypatch.setattr(sys, "argv", ["shiftbench", *command.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_cli


@pytest.fixture
def get_error(run_cli):
    def get_error(command):
        code, _, stderr = run_cli(command)
        (message,) = (line for line in stderr.splitlines() if not line.startswith("Reading "))
        assert code == 2
        return message

    return get_error


def test_complete_cache_is_read_without_write_access(run_cli):
    code, expected, _ = run_cli("data check photos")
    Path("weights").write_bytes(b"abc")
    checksum = f"md5:{hashlib.md5(b'abc').hexdigest()}"
    with deny_writes():
        assert run_cli("data check photos") == (0, expected, "")
        assert fetch_file("unused", checksum, Path("weights")) == Path("weights")
    assert code == 0


@pytest.mark.parametrize(
    ("command", "option"),
    [("data check photos", "--data b"), (INIT, "--out b.toml"), ("init --agent a", "--out b.py")],
)
def test_read_only_directory(run_cli, get_error, command, option, monkeypatch):
    # Another user may be unable to read the installation, so templates and modules load first.
    paths = Path(scaffold.__file__).parent.glob("*.jinja")
    loader = DictLoader({path.name: path.read_text("utf-8") for path in paths})
    for module in (scaffold.agent_file, scaffold.suite_file):
        monkeypatch.setattr(module, "PackageLoader", lambda *_: loader)
    assert run_cli(f"{command} {option}")[0] == 0
    with deny_writes():
        assert "permission denied" in get_error(command)


def test_disk_full_error_from_any_command(get_error, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device", "scores.csv")

    monkeypatch.setattr("shiftbench.cli.app", fail)
    assert "scores.csv: the disk is full" in get_error("run")


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_failed_write_without_errno_is_diagnosed(save):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(StorageError, match="size limit"), replacing(Path("out/a")) as scratch:
            save({"weight": torch.zeros(100_000)}, scratch)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path("out").iterdir())


def test_unrelated_error_in_writer_is_not_hidden():
    with pytest.raises(KeyError), replacing(Path("a")):
        raise KeyError


@pytest.mark.parametrize(
    ("link", "target", "command"),
    [
        ("photos/0/loop", "loop", INIT),
        ("photos/0/loop.png", "loop.png", "data check photos"),
        ("loop", "loop", "report loop"),
        ("loop", "loop", "run --out loop/results"),
        ("data", "data", "data check photos"),
        ("loop.py", "loop.py", "init loop.py:build"),
    ],
)
def test_symlink_loop(get_error, link, target, command):
    Path(link).symlink_to(target)
    assert "symbolic link loop" in get_error(command)


def test_symlink_loop_in_python_api():
    Path("loop.toml").symlink_to("loop.toml")
    with pytest.raises(sb.InputError, match="symbolic link loop"):
        sb.load_benchmark("loop.toml")


def test_non_utf8_argument(get_error):
    assert r"'caf\xe9' is not valid UTF-8" in get_error(f"run --out {NON_UTF8_NAME}")


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names of arbitrary bytes")
def test_non_utf8_name_is_refused_only_for_directories(run_cli, get_error):
    expected = run_cli("data check photos")[:2]
    Path("photos/0/0.png").rename(f"photos/0/{NON_UTF8_NAME}.png")
    assert run_cli("data check photos")[:2] == expected
    Path("photos/0").rename(f"photos/{NON_UTF8_NAME}")
    assert r"photos named 'caf\xe9' is not valid UTF-8" in get_error(INIT)
