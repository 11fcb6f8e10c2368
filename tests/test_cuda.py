from dataclasses import replace

import pytest
import torch
from conftest import psnr
from PIL import Image

from ccs_cli import Decoder, benchmark, encode
from ccs_cli.decoders.tensors import read_tensors
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.training import loop
from ccs_cli.training.settings import Settings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


RATES = [{}, {"ratio": "1/2"}, {"ratio": "1/16", "plain": True}, {"bpp": 0.5}]
CASES = [rate | {"model": model} for model in ("adaptive", "multirate") for rate in RATES]


@pytest.mark.parametrize("options", [*CASES, {"model": "mrccsnet", "gray": True}], ids=str)
def test_cuda_decodes_as_the_cpu_does(photo, options):
    image = photo[..., 1] if options.get("gray") else photo
    encoded = encode(image, **options)
    cpu, cuda = (psnr(Decoder(device=device).decode(encoded), image) for device in ("cpu", "cuda"))
    assert abs(cpu - cuda) < (
        0.05 if options["model"] == "adaptive" else 0.02
    )  # its CPU path is in 8 bits


def test_solvers_run_on_cuda(small, tmp_path):
    Image.fromarray(small).save(tmp_path / "a.png")
    cpu, cuda = (
        [
            row["psnr"]
            for row in benchmark([str(tmp_path)], ["tv", "bcs-spl", "gsr"], ["1/4"], device=device)
        ]
        for device in ("cpu", "cuda")
    )
    assert cuda == pytest.approx(cpu, abs=0.3)


@pytest.mark.parametrize(
    "model",
    [
        ModelConfig("adaptive", widths=(32, 64, 96), blocks=2),
        ModelConfig("multirate", blocks=2),
        ModelConfig("csnet", 16),
    ],
    ids=lambda model: model.architecture,
)
def test_graph_warm_up_does_not_count_as_steps_even_after_a_resume(photo, tmp_path, model):
    Image.fromarray(photo).save(path := tmp_path / "a.png")
    settings, output = (
        replace(Settings("a", model), steps=6, crop=64),
        loop.Output(tmp_path / "out.safetensors"),
    )
    arguments = settings, [path], output, torch.device("cuda"), loop.PageReader()
    assert loop.run(*arguments, compile_blocks=True, observer=lambda done, *_: done > 0.3) is None
    loop.run(*arguments, compile_blocks=True, resume=True)
    assert read_tensors(output.checkpoint)["optimiser.steps"] == 6
