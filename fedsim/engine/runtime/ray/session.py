"""Starting a private Ray that stays on loopback, or joining a cluster.

A job runs on the cluster's Ray, which may be of any version. So each private part of Ray is imported by the function
that needs it.
"""

import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray

from fedsim.config.schema import Engine
from fedsim.engine.runtime.jobs import in_job
from fedsim.errors import BadInput

log = logging.getLogger("fedsim")

PACKAGE = Path(__file__).parents[3]
TESTED_RAY = "2.61"  # as pinned in pyproject.toml
# An older Ray has no tokens, and no such class.
TOKEN_ERRORS: type[Exception] | tuple[()] = getattr(ray.exceptions, "AuthenticationError", ())
# Without a token, Ray's client gives up before it asks whether the cluster wants one.
TOKEN_REMEDY = (
    "Put it in RAY_AUTH_TOKEN; `ray get-auth-token` on the head prints it. "
    "If the cluster has no token, as under an older Ray, set RAY_AUTH_MODE=disabled."
)
# Ray puts sockets up to 64 bytes below its folder, and a socket's path may have 103 bytes on macOS.
_LONGEST_TEMP_ROOT = 23
_CONNECT_SECONDS = 5
# Nothing reads a private Ray's metrics or task records, and on a laptop their upkeep takes from the trainers.
_QUIET = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "raylet_report_resources_period_milliseconds": 1000,
    "memory_monitor_refresh_ms": 1000,
}


def local_cpus() -> int:
    """The cores that this process may use. Ray's count knows of a container's quota, but not of `taskset` or Slurm."""
    from ray._private import utils

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, int(utils.get_num_cpus(override_docker_cpu_warning=True))))


def private_cpus(engines: Iterable[Engine]) -> int:
    """The CPUs that a private Ray lists: enough for the trainers of each of these runs."""
    wanted = (engine.threads * (1 if engine.trainers == "auto" else engine.trainers) for engine in engines)
    return max(local_cpus(), *wanted)


@contextmanager
def private_ray(cpus: int, gpus: int) -> Iterator[None]:
    """Starts a Ray for this process alone, and ends it afterwards."""
    try:
        from ray._private import node, ray_constants
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
    except ImportError as error:
        raise BadInput(
            f"engine.backend: fedsim needs Ray {TESTED_RAY} to start a Ray of its own, and Ray {ray.__version__} is "
            f"installed. Run `pip install 'ray[default]=={TESTED_RAY}.*'`, or set engine.backend=inline."
        ) from error

    root = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="fedsim-", dir=root if len(os.fsencode(root)) <= _LONGEST_TEMP_ROOT else "/tmp")
    environment = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # binds 127.0.0.1 in place of the machine's address
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray writes one to the home folder
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        stack.enter_context(_environment_with(environment))
        AuthenticationTokenLoader.instance().reset_cache()
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.enter_context(_quiet_about_deaths())
        stack.enter_context(_leaving_no_process())
        # The API server queries cloud metadata addresses, and no setting stops it. The monitor serves autoscalers.
        with patch.object(node.Node, "start_api_server"), patch.object(node.Node, "start_monitor"):
            _init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                _temp_dir=folder,
                _system_config=dict(_QUIET),
            )
        yield


@contextmanager
def _environment_with(variables: dict[str, str]) -> Iterator[None]:
    """Sets these variables, and afterwards undoes all changes, one by one: other threads may be reading the rest."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


@contextmanager
def joined_ray(address: str | None) -> Iterator[None]:
    """Joins the Ray that this process already has, the one that runs it as a job, or the one at `address`."""
    if ray.is_initialized():
        with _quiet_about_deaths():
            yield
        return
    if not ray.__version__.startswith(f"{TESTED_RAY}."):
        log.warning(f"This is Ray {ray.__version__}, and fedsim is tested with Ray {TESTED_RAY}. Going on.")
    if address and not in_job():
        address = _found_address() if address == "auto" else address
        _require_listener(address)
    try:
        # A job brings its own code. Otherwise the other nodes may have no fedsim, or another version.
        _init(address="auto" if in_job() else address, runtime_env=None if in_job() else {"py_modules": [str(PACKAGE)]})
    except TOKEN_ERRORS as error:
        ray.shutdown()
        raise BadInput(f"engine.address: the cluster at {address} wants its token. {TOKEN_REMEDY}") from error
    except (ConnectionError, RuntimeError, ValueError) as error:
        ray.shutdown()
        raise BadInput(_why_not_joined(address, error)) from error
    try:
        with _quiet_about_deaths():
            yield
    finally:
        ray.shutdown()


def _why_not_joined(address: str | None, error: Exception) -> str:
    failure = "This job cannot join its cluster" if in_job() else f"engine.address: cannot join {address}"
    if "Version mismatch" in str(error):  # Ray's text lists the Ray and the Python of both sides
        return f"{failure}: {error}Run fedsim with the cluster's own Python and Ray, as `fedsim submit` does."
    return f"{failure}: {error}" + ("" if in_job() else " Run fedsim on one of its nodes, or use `fedsim submit`.")


def _found_address() -> str:
    """The address that `auto` stands for. Of several, Ray would pick any, even another run's private one."""
    from ray._private import services, utils

    running = sorted(services.find_gcs_addresses())
    named = os.environ.get("RAY_ADDRESS", "auto") not in ("", "auto") or utils.read_ray_address()
    if not named and len(running) != 1:
        found = f"several Rays on this machine ({', '.join(running)})" if running else "no Ray on this machine"
        raise BadInput(f"engine.address: auto finds {found}. Give the head's HOST:PORT, or use `fedsim submit`.")
    return str(services.get_ray_address_from_environment("auto", None))


def _require_listener(address: str) -> None:
    """Refuses at once an address at which nothing answers. Ray would try for minutes."""
    if "://" in address:
        raise BadInput(
            f"engine.address: should be the head's HOST:PORT or auto, not {address}. "
            "A job server's http:// address is for `fedsim submit --address`."
        )
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise BadInput(
            f"engine.address: nothing answers at {address} ({error}). Give the HOST:PORT that `ray start` printed."
        ) from error


def _init(**options: Any) -> None:
    from ray._private import ray_constants, utils

    on_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGTERM)
    # Under `uv run`, Ray would upload the current folder and build an environment for each worker.
    with (
        patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        patch.object(utils, "set_sigterm_handler"),
        _losing_no_signal() if on_main_thread else nullcontext(),
    ):
        try:
            ray.init(logging_level=logging.ERROR, **options)
        finally:
            if on_main_thread and handler is not None:
                signal.signal(signal.SIGTERM, handler)  # Ray's C++ core installs its own


@contextmanager
def _losing_no_signal() -> Iterator[None]:
    """Raises afterwards what a handler of SIGINT or SIGTERM raised within the block, if the block dropped that.

    Python drops what is raised inside a finaliser, and Ray's start runs many.
    """
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    raised: list[BaseException] = []

    def noting(number: int, frame: object) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            raised.append(error)
            raise

    for number in [number for number, handler in handlers.items() if callable(handler)]:
        signal.signal(number, noting)
    try:
        yield
    finally:
        for number in [number for number in handlers if signal.getsignal(number) is noting]:
            signal.signal(number, handlers[number])
    if raised:
        raise raised[0]


@contextmanager
def _quiet_about_deaths() -> Iterator[None]:
    """Hides Ray's paragraph about a lost actor, which the engine reports in one line."""
    from ray._private import worker

    original = worker.print_to_stdstream

    def filtered(message: dict[str, Any], *arguments: Any, **options: Any) -> None:
        text = "".join(message.get("lines", ())) if message.get("pid") == "raylet" else ""
        if "A worker died or was killed" not in text and "has been marked dead" not in text:
            original(message, *arguments, **options)

    with patch.object(worker, "print_to_stdstream", filtered):
        yield


@contextmanager
def _leaving_no_process() -> Iterator[None]:
    """Ends all of Ray's processes afterwards.

    Ray's shutdown leaves busy workers and agents to notice by themselves, and does nothing for a half-made start.
    """
    earlier = set(psutil.Process().children(recursive=True))
    try:
        yield
    finally:
        ours = [p for p in set(psutil.Process().children(recursive=True)) - earlier if _is_rays(p)]
        try:
            ray.shutdown()
        finally:
            for process in ours:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs([process for process in ours if _is_alive(process)], timeout=1)


def _is_rays(process: psutil.Process) -> bool:
    """Whether this child process is Ray's, and not something that the user's program started meanwhile."""
    with suppress(psutil.Error, ValueError):
        family = [process, *process.parents()]
        return any("/ray/" in " ".join(member.cmdline()) for member in family[: family.index(psutil.Process())])
    return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
