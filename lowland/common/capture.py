"""Replays the whole step as a CUDA graph, one for each phase, once that graph has agreed with the eager step.

A graph holds `Step.run`, and the host runs `Step.schedule`. A step that can be replayed is static:

1. What varies with the step comes from `schedule`, as tensors that are filled before a replay.
2. The host branches only on `phase`. Each phase has its graph.
3. State keeps its address. A part assigns `memory[name]`, and the step ends by copying that into the old tensor.
4. A seed is a path from the step's seed, and each entry to `seeded` has a generator of its own.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lowland.common.data.batches import Batch
from lowland.common.engine.network import norm
from lowland.common.part import Method, is_static
from lowland.common.run_settings import RunSettings
from lowland.common.step import Schedule, Step
from lowland.utils.messages import note, warn
from lowland.utils.randomness import reseeded, seed_at, seeding_with

MOST_PHASES = 64
# A replay may be this much further from an eager step than a second eager step is, since some kernels add in any order.
# That noise comes in rare, large jumps where activations are rounded, so the floor is high.
SLACK, FLOOR = 4, 0.05

State = dict[str, list[Tensor]]


class CudaGraphs:
    """Captures work on one side stream and into one memory pool, so only one of its graphs may replay at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def supports(device: torch.device) -> bool:
        return device.type == "cuda"

    def has_room(self) -> bool:
        """Whether an eager step fits into the memory that the graphs leave free."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0] > torch.cuda.memory_reserved(self.device)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Runs eagerly on the stream of the capture, so that all that is set up lazily is set up for that stream."""
        current = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)

    def capture(self, work: Callable[[], None], draws: int) -> Callable[[int], None]:
        """Returns what replays `work` with the seeds of a given step. It enters `seeded` as often as `draws` says."""
        graph, seeds = torch.cuda.CUDAGraph(), list[int]()
        generators = [torch.Generator(self.device) for _ in range(draws)]
        if torch.__version__ < "2.14":  # which registers them on first use, and warns of this call
            for generator in generators:
                graph.register_generator_state(generator)

        @contextmanager
        def next_generator(seed: int, _: torch.device | None) -> Iterator[None]:
            seeds.append(seed)
            with reseeded(seed, None), self._drawing_from(generators[len(seeds) - 1]):
                yield

        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # the pool cannot reuse what eager steps have left in the cache
        # A failed capture may leave the default generator and the current stream unusable, so it gets stand-ins.
        with self._drawing_from(torch.Generator(self.device)), torch.cuda.stream(self._stream):
            # Other threads go on: the loader's pins memory, and NCCL's watches its collectives.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                with seeding_with(next_generator):
                    work()
            finally:
                graph.capture_end()

        def replay(step: int) -> None:
            for generator, seed in zip(generators, seeds, strict=True):
                generator.manual_seed(seed_at(seed, step))
            graph.replay()

        return replay

    @contextmanager
    def _drawing_from(self, generator: torch.Generator) -> Iterator[None]:
        default = torch.cuda.default_generators[self.device.index]
        before = default.graphsafe_get_state()
        default.graphsafe_set_state(generator)
        try:
            yield
        finally:
            default.graphsafe_set_state(before)


def why_eager(settings: RunSettings, method: Method, device: torch.device) -> str | None:
    """Why `cuda_graph: auto` makes no graph."""
    if not CudaGraphs.supports(device):
        return "there is no CUDA device"
    if dynamic := [name for name, part in method.parts.items() if not is_static(part)]:
        return f"{dynamic[0]} does not declare static = True"
    if settings.model.is_user_code and settings.cuda_graph == "auto":
        return f"{settings.model.name} may branch in Python. If it never does, set cuda_graph=true"
    return None


def explain_eager(asked: RunSettings, method: Method, device: torch.device) -> None:
    """Says why the step is not a CUDA graph, if the user could have expected one."""
    expected = asked.cuda_graph is True or (asked.cuda_graph == "auto" and CudaGraphs.supports(device))
    if expected and (reason := why_eager(asked, method, device)):
        note(f"The step is not a CUDA graph, because {reason}.")


def runner_of(step: Step) -> Callable[[Batch, int], None]:
    return CapturedStep(step) if step.settings.cuda_graph else step


class CapturedStep:
    """A phase runs eagerly the first time, is captured and checked the second time, and is replayed from then on."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.distributed = step.network.parallel.distributed
        self.graphs: CudaGraphs | None = CudaGraphs(step.network.device)
        self.replays: dict[Hashable, Callable[[int], None]] = {}
        self.fault = ""
        """Why it has given up its graphs."""
        self._schedules: dict[Hashable, Schedule] = {}  # each phase's first, whose tensors its graph reads
        self._batch: Batch | None = None  # which all graphs read

    def __call__(self, batch: Batch, index: int) -> None:
        schedule = self.step.schedule(index, self._can_measure_terms)
        if schedule.phase in self.replays:
            self._replay(batch, schedule)
        elif self.graphs and schedule.phase in self._schedules:
            self._capture_and_check(self.graphs, batch, schedule)
        elif self.graphs and len(self._schedules) < MOST_PHASES:
            self._schedules[schedule.phase] = schedule
            self._batch = self._batch or tree_map_only(Tensor, torch.clone, batch)
            self._warm_up(self.graphs, batch, schedule)
        else:
            self.step.run(batch, schedule)

    def _can_measure_terms(self) -> bool:
        """That is a phase of its own, which first runs beside the graphs. A log's figure must not end the run."""
        if not (self.graphs and self.replays) or any(self._schedules[phase].measures_terms for phase in self.replays):
            return True
        return not self.distributed.any_process(not self.graphs.has_room())

    def _replay(self, batch: Batch, schedule: Schedule) -> None:
        inputs = _tensors((self._batch, self._schedules[schedule.phase].tensors))
        for target, source in zip(inputs, _tensors((batch, schedule.tensors)), strict=True):
            target.copy_(source)
        self.replays[schedule.phase](schedule.step)

    def _warm_up(self, graphs: CudaGraphs, batch: Batch, schedule: Schedule) -> int:
        """Takes the step eagerly, and returns how often it entered `seeded`."""
        seeds = []

        def counted(seed: int, device: torch.device | None) -> AbstractContextManager[None]:
            seeds.append(seed)
            return reseeded(seed, device)

        with graphs.warming_up(), seeding_with(counted):
            self.step.run(batch, schedule)
        return len(seeds)

    def _capture_and_check(self, graphs: CudaGraphs, batch: Batch, schedule: Schedule) -> None:
        """Captures the step and compares its replay with the eager step. Either way, the step is taken once."""
        state = self.step.tensors()
        start = _copied(state)
        draws = self._warm_up(graphs, batch, schedule)
        if _addresses(self.step.tensors()) != _addresses(state):  # a part has made new memory, so it is not yet static
            return
        if self.step.was_skipped():  # two steps that change no weight would agree whatever the graph does
            return
        eager = _copied(state)
        self._restore(state, start)
        self._warm_up(graphs, batch, schedule)
        noise = _distances(state, eager, start)

        # It is captured on an earlier step's inputs, so whatever it wrongly keeps of them shows in the check.
        inputs = self._batch, self._schedules[schedule.phase]
        fault = None
        try:
            self.replays[schedule.phase] = graphs.capture(lambda: self.step.run(*inputs), draws)  # type: ignore[arg-type]
        except Exception as error:  # anything that a model or a part may raise there
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            fault = f"Capturing the step as a CUDA graph failed ({cause:.200})"
        self._restore(state, start)
        if not self.distributed.any_process(bool(fault)):  # or the replay would wait for the others' collectives
            self._replay(batch, schedule)
            found = _distances(state, eager, start)
            if wrong := [name for name in found if not found[name] <= SLACK * noise[name] + FLOOR]:
                fault = f"The CUDA graph's replay differed from the eager step in '{wrong[0]}'"
            if not self.distributed.any_process(bool(fault)):
                return
        self.fault = fault or "The CUDA graph failed in another process"
        # Before torch 2.14, a failed capture keeps its pool of memory.
        warn(f"{self.fault}, so the run goes on without it. If memory runs out, resume it with cuda_graph=false.")
        self.graphs, self._batch = None, None
        self.replays.clear()
        self._restore(state, eager)

    @torch.no_grad()
    def _restore(self, state: State, values: State) -> None:
        for part in self.step.parts.values():
            part.memory.discard_writes()
        for tensor, value in zip(_tensors(state), _tensors(values), strict=True):
            tensor.copy_(value, non_blocking=True)


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _addresses(state: State) -> list[int]:
    return [tensor.data_ptr() for tensor in _tensors(state)]


def _copied(state: State) -> State:
    # Only the device reads these again. On a GPU that others use too, each wait for it costs milliseconds.
    return {name: [each.to("cpu", copy=True, non_blocking=True) for each in own] for name, own in state.items()}


def _distances(found: State, expected: State, start: State) -> dict[str, float]:
    """Compares two steps: how far apart each holder's tensors ended, over how far they went. It is from 0 to 1."""
    distances = {}
    for name in found:
        shares = []  # NaN for a tensor that stayed as it was
        for tensors in zip(found[name], expected[name], start[name], strict=True):
            moved = (each.to(tensors[0].device, non_blocking=True) for each in tensors)
            ours, theirs, before = (each.double().nan_to_num(0, 0, 0).flatten() for each in moved)
            shares.append(norm(ours - theirs) / (norm(ours - before) + norm(theirs - before)))
        distances[name] = float(torch.stack(shares).nanmean().nan_to_num(0)) if shares else 0
    return distances
