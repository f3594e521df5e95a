"""The one module that touches CUDA's graphs, streams and graph-safe generators."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from lowland.common.utils.randomness import reseeded, seed_at, seeding_with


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
