"""State for a checkpoint, gathered from the objects that hold it."""

from abc import ABC, abstractmethod
from typing import Any


class Stateful(ABC):
    @abstractmethod
    def holders(self) -> dict[str, Any]:
        """By name, objects with `state_dict` and `load_state_dict`, or None for one that this run lacks."""

    def state_dict(self) -> dict[str, Any]:
        return {name: holder.state_dict() for name, holder in self.holders().items() if holder is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, holder in self.holders().items():
            if holder is not None:
                holder.load_state_dict(state[name])
