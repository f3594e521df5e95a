"""A model as it is before the first step."""

from pathlib import Path

from torch import nn

from lowland.common.data.preprocessing import Preprocessing
from lowland.common.models.backbones import build_model
from lowland.common.models.heads import find_head
from lowland.common.models.lora import add_lora
from lowland.common.models.settings import ModelSettings
from lowland.common.runs.run_folder import RunFolder
from lowland.common.training.provenance import require_unseen
from lowland.common.training.trainer import Trainer
from lowland.common.utils.errors import InputError
from lowland.common.utils.randomness import seed_for, seeded


def initial_model(
    trainer: Trainer, wanted: ModelSettings, purpose: str = "model", channels: int | None = None
) -> tuple[nn.Module, Preprocessing]:
    settings, table = trainer.settings, trainer.table
    with seeded(seed_for(settings.seed, purpose)):
        channels, linear_head = channels or table.channels, bool(head_needed_by(trainer) or wanted.start_from)
        model, wants = build_model(wanted, len(table.classes), channels, settings.data.size, linear_head)
    if wanted.start_from:
        run = RunFolder(Path(wanted.start_from))
        try:
            run.require_model()
            require_unseen(run, trainer)
            _take_encoder(model, find_head(model, wants.shape, "it"), run)
        except InputError as error:
            raise InputError(f"model.start_from: {error}") from error
    if wanted.lora:
        with seeded(seed_for(settings.seed, purpose, "lora")):
            add_lora(model, find_head(model, wants.shape, "model.lora"), wanted.lora)
    return model, wants


def head_needed_by(trainer: Trainer) -> str | None:
    """What needs the model's last step to be a linear layer, if anything does."""
    settings = trainer.settings
    if trainer.method.declaring("needs_features") or not trainer.objective.uses_labels:
        return f"method={settings.method}"
    keys = {"calibrate": settings.calibrate, "optimizer.head_only": settings.optimizer.head_only}
    return settings.model.head_needed_by or next((key for key, value in keys.items() if value), None)


def _take_encoder(model: nn.Module, head: str, run: RunFolder) -> None:
    stored, own = (
        {name: tensor for name, tensor in state.items() if not name.startswith(f"{head}.")}
        for state in (run.read_model().weights, model.state_dict())
    )
    for name in own | stored:
        if name not in own or name not in stored or own[name].shape != stored[name].shape:
            raise InputError(
                f"the model of {run.path} differs from this one at '{name}'. "
                "Give both the same model.name, and images with as many channels."
            )
    model.load_state_dict(stored, strict=False)
