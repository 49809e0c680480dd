"""Starting Ray while torch is imported, and the first actors while the data is read."""

import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter

from fedsim.config.plugins import is_reference
from fedsim.config.registry import KINDS
from fedsim.config.schema import Experiment
from fedsim.engine.runtime.jobs import in_job
from fedsim.models import PRETRAINED
from fedsim.own_process import first_import_of_torch

_ENGINE = "fedsim.cli.running"


@contextmanager
def early_start(settings: Experiment | None, out: str | None) -> Iterator[None]:
    """Imports the engine. Where a run is all but sure to need a private Ray, the block finds that started."""
    with ExitStack() as stack:
        if not (settings and _needs_private_ray(settings, out)):
            with first_import_of_torch():
                import_module(_ENGINE)
            yield
            return
        with first_import_of_torch():
            import_module("numpy")  # both threads need it, and its modules import one another in circles
            from fedsim.engine.runtime.ray.session import private_cpus, private_ray

            # Ray stays on the main thread: its processes end with the thread that began them.
            with ThreadPoolExecutor(1, "fedsim-imports") as thread:
                imported = thread.submit(_import_for, settings)
                stack.enter_context(private_ray(private_cpus([settings.engine]), gpus=0))
                imported.result()
        from fedsim.engine.runtime.ray.cluster import open_cluster

        with open_cluster([settings.engine]) as cluster:
            cluster.adopt(stack.pop_all())
            yield


def _import_for(settings: Experiment) -> None:
    """Imports what this run will use, but none of the user's own code."""
    for module in (_ENGINE, "fedsim.engine.runtime.ray.backend", "fedsim.data.sources"):
        import_module(module)
    for kind in KINDS.values():
        if not is_reference(name := attrgetter(kind.key)(settings).name):
            kind.find(name)[1].model_rebuild()


def _needs_private_ray(settings: Experiment, out: str | None) -> bool:
    engine = settings.engine
    if "torch" in sys.modules or engine.backend != "ray" or engine.address or in_job() or not find_spec("ray"):
        return False
    may_have_gpus = engine.device == "cuda" or (engine.device == "auto" and shutil.which("nvidia-smi"))
    may_be_finished = out and os.path.isdir(os.path.join(os.path.expanduser(out), "checkpoint"))
    # Only torch can count the GPUs for Ray, and a pretrained model's checks come before any actor.
    return not (may_have_gpus or may_be_finished or settings.model.name in PRETRAINED)
