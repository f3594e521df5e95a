import os
import shutil
import tempfile
from pathlib import Path

# Before Hugging Face's libraries read them: no test may use the network or the user's caches.
CACHE = tempfile.TemporaryDirectory()
os.environ.update(XDG_CACHE_HOME=CACHE.name, HF_HOME=CACHE.name, HF_HUB_OFFLINE="1")
# Also for the processes that tests start. The test models are too small to gain from more threads.
ROOT = str(Path(__file__).parents[1])
os.environ.update(
    OMP_NUM_THREADS="1", PYTHONPATH=os.pathsep.join([ROOT, *filter(None, [os.environ.get("PYTHONPATH")])])
)

import pytest  # noqa: E402
import torch  # noqa: E402

from lowland.commands.cli import main  # noqa: E402
from tests.inputs import write_backbone, write_clip  # noqa: E402
from tests.pretended_gpu import pretend_gpu  # noqa: E402


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    """Tests that compare bits run on the CPU everywhere. Those marked `cuda` need a GPU."""
    has_gpu = torch.cuda.is_available()  # asked first, because the answer is cached
    if request.node.get_closest_marker("cuda") is None:
        monkeypatch.setattr("lowland.utils.hardware.best_device", lambda *_: torch.device("cpu"))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif not has_gpu:
        pytest.skip("needs a GPU")


@pytest.fixture
def gpu(monkeypatch):
    """Runs the test on a pretended GPU."""
    with pretend_gpu(monkeypatch) as mode:
        yield mode


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """What lets a dinov2 recipe run in a moment, with no download."""
    return write_backbone(tmp_path_factory.mktemp("backbone")), "data.image_size=16", "precision=fp32", "workers=0"


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """What lets a recipe on CLIP run in a moment, with no download."""
    return write_clip(tmp_path_factory.mktemp("clip")), "data.image_size=16", "precision=fp32", "workers=0"


@pytest.fixture
def cli(capsys):
    """Runs a command, checks its exit code, and gives what it printed."""

    def run(*arguments, code=0):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert exit_code == code, printed.err
        return printed

    return run


@pytest.fixture
def refusal(cli):
    """The one message with which a command refuses its input."""

    def run(*arguments):
        printed = cli(*arguments, code=2)
        assert printed.out == ""
        assert printed.err.count("error: ") == 1
        return printed.err[printed.err.index("error: ") :]

    return run


@pytest.fixture
def browser():
    """Headless Chromium, which reaches only this machine."""
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    flags = ["--headless", "--disable-dev-shm-usage", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened
