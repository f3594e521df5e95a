"""The base of every section of a recipe, and the roles of its keys."""

from enum import Enum
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Settings(BaseModel):
    """A typed section of a recipe. The docstring under each field is its entry in the manual."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


def _number_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


Name = Annotated[str, BeforeValidator(_number_as_text), Field(min_length=1)]


class Role(Enum):
    """Annotates a field with how runs, sweeps and reports treat it."""

    COMPUTE = "says how to compute and not what, so it may change when a run resumes"
    LOGGING = "changes what is logged, and no result"
    SETTLED = "its `auto` is settled when a run begins, and holds on whatever hardware the run goes on"
    LOCATION = "may change when a run resumes, if it names the same data in another place"
    LABELS = "says which images have labels"
    SPLIT = "says which images are held out"
    SOUP = "must be equal in the runs of a soup"
