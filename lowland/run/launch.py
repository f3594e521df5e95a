"""Starts the processes of `--nproc` through torch's launcher, and turns their end into one message."""

import logging
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing import resource_tracker
from pathlib import Path

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from lowland.utils.messages import InputError, LostProcess, Stopped, TrainingError
from lowland.utils.process import SIGNALS, deferred_signals, tune_process

GOES_ON = "The same command goes on from the last checkpoint."


def launch(work: Callable[[], object], processes: int) -> None:
    """Calls `work`, which must pickle, in each of a group of new processes on this machine."""
    for name in list(logging.root.manager.loggerDict):  # they would repeat our one message at length
        if name.startswith(("torch.distributed.elastic", "torch.distributed.launcher", "torch.multiprocessing")):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    # Slurm's warning reaches every process, and would kill this helper of `multiprocessing`, which inherits our mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # The launcher never puts back the signal handlers that it replaces.
    with tempfile.TemporaryDirectory() as folder, deferred_signals(impatient=False):
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=processes,
            run_id="lowland",
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(folder),
            signals_to_handle=",".join(number.name for number in SIGNALS),
        )
        try:
            elastic_launch(config, _member)(work, Path(folder), max(1, torch.get_num_threads() // processes))
        except SignalException as error:
            raise _first_cause(Path(folder)) or Stopped(f"Stopped. {GOES_ON}", error.sigval) from None
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else "failed"
            raise _first_cause(Path(folder)) or TrainingError(f"Process {rank} {how}. {GOES_ON}") from None
        if lost := _first_cause(Path(folder), "*.lost"):
            raise lost


def _member(work: Callable[[], object], folder: Path, threads: int) -> None:
    torch.set_num_threads(threads)
    tune_process()
    if sys.platform == "linux":  # one machine needs no network, nor a host name that resolves
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        work()
        return
    except LostProcess as error:
        (folder / f"{os.getpid()}.lost").write_bytes(pickle.dumps(error))
        os._exit(0)  # so that the launcher names the process that did fail
    except (InputError, TrainingError) as error:
        (folder / f"{os.getpid()}.cause").write_bytes(pickle.dumps(error))
    except KeyboardInterrupt:
        pass
    except Exception:
        traceback.print_exc()
    os._exit(1)  # an orderly exit would wait for the others' collectives


def _first_cause(folder: Path, pattern: str = "*.cause") -> Exception | None:
    causes = sorted((path for path in folder.glob(pattern) if path.stat().st_size), key=lambda p: p.stat().st_mtime_ns)
    return pickle.loads(causes[0].read_bytes()) if causes else None
