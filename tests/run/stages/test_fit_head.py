import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

import lowland
from lowland.common.step import Step
from lowland.curvature.landscape import Landscape
from lowland.data.preprocessing import Preprocessing
from lowland.models.scoring import EvalLoader
from tests.helpers import fail_before, make_experiment, same_bits, tiny, weights_of

FITTED = "model.fit_head=probe", "model.name=cnn-2"


@pytest.mark.parametrize("refiner", ["null", "test_resnet", "cnn-1"])
def test_the_first_step_finds_each_head_at_the_optimum_for_its_own_features(refiner, tmp_path, monkeypatch):
    arguments, seen = tiny("ssl", "sft", *FITTED, f"sft.model={refiner}"), []

    def stop(step, batch, index):
        seen.append(step)
        raise KeyboardInterrupt

    monkeypatch.setattr(Step, "__call__", stop)
    with pytest.raises(KeyboardInterrupt):
        lowland.train(*arguments, out=tmp_path)
    experiment = make_experiment(*arguments)
    views = Preprocessing(8, (0.5,), (0.5,))

    def is_optimal(model):
        labeled, taken = (
            Landscape.of(
                model.eval(), experiment.table, EvalLoader(experiment.table.images, views), experiment.split.labeled
            ),
            [],
        )
        head = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)][-1]
        head.register_forward_hook(lambda _, inputs, __: taken.append(inputs[0].detach().double().numpy()))
        found = model(labeled.images).log_softmax(1).detach()
        centered = taken[0] - taken[0].mean(0)
        inputs = np.c_[centered / np.sqrt(np.sum(centered**2) / 20), np.ones(20)]

        def loss_and_gradient(flat):
            weights = flat.reshape(-1, 10)
            log_p, truth, pull = (
                log_softmax(inputs @ weights, 1),
                np.eye(10)[labeled.labels],
                (0.1 / 20 + 3e-4) * weights,
            )
            pull[-1] = 0
            loss = -np.sum(truth * log_p) / 20 + np.sum(pull * weights) / 2
            return loss, (inputs.T @ (np.exp(log_p) - truth) / 20 + pull).ravel()

        best = minimize(loss_and_gradient, np.zeros(10 * inputs.shape[1]), jac=True, method="L-BFGS-B", tol=1e-12).x
        return np.allclose(found, log_softmax(inputs @ best.reshape(-1, 10), 1), atol=1e-2)

    assert is_optimal(seen[0].network.model)
    assert is_optimal(seen[0].refiner.optimizer.network.model) == (refiner != "cnn-1")  # which starts from scratch


def test_a_resumed_run_keeps_its_trained_head(tmp_path, monkeypatch):
    arguments = tiny("domaingen", "erm", *FITTED)
    lowland.train(*arguments, out=tmp_path / "unbroken")
    with monkeypatch.context() as patch:
        fail_before(3, KeyboardInterrupt(), patch)
        with pytest.raises(KeyboardInterrupt):
            lowland.train(*arguments, out=tmp_path / "resumed")
    lowland.train(*arguments, out=tmp_path / "resumed")
    assert same_bits(weights_of(tmp_path / "unbroken"), weights_of(tmp_path / "resumed"))


def headless_net(num_classes, in_chans):
    return torch.nn.Sequential(torch.nn.Conv2d(in_chans, num_classes, 8), torch.nn.Flatten())


def test_a_model_without_a_linear_head_is_refused(refusal, tmp_path):
    arguments = tiny("ssl", "erm", "model.fit_head=probe", f"model.name={__name__}:headless_net")
    assert "model.fit_head needs a model whose last step" in refusal("train", *arguments, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
