import shutil

import numpy as np
import pytest
import torch

import lowland
from tests.helpers import PLAIN, fail_before, gradients_of, make_step, moved, record_searches, tiny, weights_of
from tests.inputs import domain_folders, write_images


def among_the_others(embeddings):
    """For each view, the log probability of each other one."""
    found = []
    for i, view in enumerate(embeddings):
        scores = {j: (torch.cosine_similarity(view, other, dim=0) / 0.5).exp() for j, other in enumerate(embeddings)}
        del scores[i]
        found.append({j: (score / sum(scores.values())).log().item() for j, score in scores.items()})
    return found


def test_the_loss_and_the_inconsistency_are_those_of_the_contrastive_logits(monkeypatch):
    step, (batch,) = make_step(*tiny("ssl", "simclr+iam", PLAIN, "iam.rho=1"))
    searches = record_searches(monkeypatch)
    gradients_of(step, batch)
    logged, model, images = step.meter.read(), step.network.model, torch.cat(batch.weak + batch.strong)
    assert model(images).shape == (16, 128)
    clean, perturbed = among_the_others(model(images)), among_the_others(moved(model, searches[0].perturbation)(images))
    assert logged["loss/contrastive"] == pytest.approx(-np.mean([clean[i][(i + 8) % 16] for i in range(16)]), rel=1e-4)
    kl = [sum(np.exp(p[j]) * (p[j] - q[j]) for j in p) for p, q in zip(clean, perturbed, strict=True)]
    assert logged["inconsistency/S"] == pytest.approx(np.mean(kl), rel=1e-2)


def test_a_run_is_a_classifier_and_its_encoder_starts_another(cli, refusal, tmp_path):
    result = lowland.train(*tiny("ssl", "simclr", "model.name=cnn-4", "data.labels=200"), out=tmp_path / "first")
    assert result.accuracy > 0.14  # four standard errors above chance
    assert f"{result.accuracy:.2%}" in cli("evaluate", tmp_path / "first").out

    later = tiny("ssl", "sft", f"model.start_from={tmp_path / 'first'}")
    step, _ = make_step(*later, "model.name=cnn-4")
    stored = weights_of(tmp_path / "first")
    for network in (step.network, step.refiner.optimizer.network):
        fresh = [name for name, tensor in network.model.state_dict().items() if not torch.equal(tensor, stored[name])]
        assert fresh == ["21.weight", "21.bias"]
    for command in ("train", "sweep"):
        assert "differs from this one" in refusal(command, *later, "model.name=cnn-2", "--out", tmp_path / "other")


def test_an_encoder_may_not_have_seen_the_test_images_and_may_be_gone_on_resuming(refusal, tmp_path, monkeypatch):
    source = write_images(tmp_path / "data", domain_folders())
    shared = tiny("domaingen", "erm", f"data.source={source}", "data.labels=null", "data.test_domain=art")
    lowland.train(*shared, out=tmp_path / "first")
    later = *shared, f"model.start_from={tmp_path / 'first'}"
    for command, domains in (("train", "photo"), ("sweep", "art,photo")):
        message = refusal(command, *later, f"data.test_domain={domains}", "--out", tmp_path / "other")
        assert "trained on 8 of this run's validation and test images" in message
    with monkeypatch.context() as patch:
        fail_before(3, KeyboardInterrupt(), patch)
        with pytest.raises(KeyboardInterrupt):
            lowland.train(*later, out=tmp_path / "later")
    shutil.rmtree(tmp_path / "first")
    assert lowland.train(*later, out=tmp_path / "later").accuracy is not None


def biasless_net(num_classes, in_chans):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, num_classes, bias=False))


def test_a_head_that_could_not_hold_the_probe_is_refused(refusal, tmp_path):
    arguments = tiny("ssl", "simclr", "model.name=tests.ssl.test_simclr:biasless_net")
    assert "with a bias" in refusal("train", *arguments, "--out", tmp_path / "run")
