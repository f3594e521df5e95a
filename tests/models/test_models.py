import pytest
import torch
from torch import nn

from lowland.models.layers import evaluating
from lowland.utils.messages import InputError
from tests.helpers import backbone_of, make_step, snapshot, tiny


@pytest.mark.parametrize(
    ("name", "millions"), [("wrn-28-2", 1.47), ("wrn-16-8", 10.96), ("wrn-37-2", 5.93), ("wrn-34-2-relu", 1.86)]
)
def test_wide_resnets_have_their_published_sizes(name, millions):
    model = backbone_of(10, 32, name=name).model
    slopes = {layer.negative_slope for layer in model.modules() if isinstance(layer, nn.LeakyReLU)}
    assert slopes == {0 if name.endswith("relu") else 0.1}
    assert sum(weight.numel() for weight in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.01)


@pytest.mark.parametrize(
    ("name", "stem_fan", "head_fan"), [("wrn-10-2", 16 * 9, 128 + 100), ("wrn-10-2-relu", 3 * 9, 128)]
)
def test_wide_resnets_start_as_their_authors_do(name, stem_fan, head_fan):
    torch.manual_seed(0)
    model = backbone_of(100, 32, name=name).model
    assert model.stem.weight.std().item() == pytest.approx((2 / stem_fan) ** 0.5, rel=0.1)
    assert model.head.weight.std().item() == pytest.approx((2 / head_fan) ** 0.5, rel=0.03)
    assert not model.head.bias.any()


def test_a_timm_model_brings_its_own_normalization():
    preprocessing = backbone_of(4, 32, name="resnet18.a1_in1k").preprocessing
    assert preprocessing.mean == (0.485, 0.456, 0.406)


def test_frozen_batchnorm_keeps_its_statistics_and_trains_its_scale_also_after_an_evaluation():
    step, (batch,) = make_step(*tiny("ssl", "fixmatch+iam", "model.freeze_batchnorm=true"))
    with evaluating([step.network.model]):
        assert not step.network.model.training
    before = snapshot(step.network.model)
    step(batch, 0)
    changed = {name for name, now in snapshot(step.network.model).items() if not torch.equal(now, before[name])}
    assert {name for name in changed if name.startswith("1.")} == {"1.weight", "1.bias"}


@pytest.mark.parametrize(("share", "trained"), [(0.5, {"layer3", "layer4", "fc"}), (0.99, {"fc"})])
def test_the_first_layers_are_frozen(share, trained):
    model = backbone_of(4, 32, name="resnet18", freeze_share=share).model
    assert all(weight.requires_grad == (name.split(".")[0] in trained) for name, weight in model.named_parameters())


def test_prompt_tuning_trains_the_tokens_of_every_layer_and_the_head_only():
    step, (batch,) = make_step(*tiny("ssl", "sft+iam", "model.name=test_vit", "model.prompts=3", "data.image_size=32"))
    model, before = step.network.model, snapshot(step.network.model)
    step(batch, 0)
    changed = {name for name, now in snapshot(model).items() if not torch.equal(now, before[name])}
    assert changed == {"head.weight", "head.bias", *(f"blocks.{layer}.prompts" for layer in range(len(model.blocks)))}


def wrong_width(num_classes, in_chans):
    return nn.Sequential(nn.Flatten(), nn.Linear(in_chans * 64, num_classes + 1))


@pytest.mark.parametrize(
    ("settings", "size", "message"),
    [
        ({"name": "resnet1"}, 32, "Did you mean 'resnet18'"),
        ({"name": "resnet18.a9_in1k"}, 32, "timm has no 'resnet18.a9_in1k'. Did you mean"),
        ({"name": "wrn-27-2"}, 32, r"6n \+ 4"),
        ({"name": "cnn-8", "pretrained": True}, 32, "no pretrained weights"),
        ({"name": "cnn-8", "prompts": 2}, 32, "needs one of timm's vit"),
        ({"name": "resnet18.a1_in1k", "pretrained": True}, 32, "Cannot reach the hub.*model.pretrained=false"),
        ({"name": "nowhere:net"}, 32, "No module named 'nowhere'"),
        ({"name": f"{__name__}:wrong_width"}, 8, r"must return logits of shape \[2, 5\], but returned \[2, 6\]"),
        ({"name": f"{__name__}:wrong_width"}, 9, "Check data.image_size"),
    ],
)
def test_a_model_that_cannot_be_built_says_why(settings, size, message):
    with pytest.raises(InputError, match=message):
        backbone_of(5, size, **settings)
