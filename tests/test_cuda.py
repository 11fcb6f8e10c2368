from dataclasses import replace

import numpy as np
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
CASES = [rate | {"model": model} for model in ("adaptive", "multirate", "global") for rate in RATES]
CASES += [{"matrix": name, "ratio": "1/4"} for name in ("gaussian", "walsh", "gsm")]


@pytest.mark.parametrize("options", [*CASES, {"model": "mrccsnet", "gray": True}], ids=str)
def test_cuda_decodes_as_the_cpu_does(photo, options):
    image = photo[..., 1] if options.get("gray") else photo
    if "matrix" in options:
        image = image[:256, :256]  # Walsh and gsm patterns need sides that are powers of two
    encoded = encode(image, **options)
    cpu, cuda = (psnr(Decoder(device=device).decode(encoded), image) for device in ("cpu", "cuda"))
    is_float_on_cpu = options.get("model") in ("multirate", "mrccsnet")  # the others use 8 bits
    assert abs(cpu - cuda) < (0.02 if is_float_on_cpu else 0.05)
    assert cuda > psnr(Decoder(initial=True).decode(encoded), image)


@pytest.mark.parametrize("model", ["adaptive", "global"])
@pytest.mark.parametrize("precision", ["high", "medium"])
def test_an_exact_file_stays_exact_in_a_program_that_allows_tf32(model, precision):
    image = np.random.default_rng(0).integers(0, 1 << 16, (64, 64), dtype=np.uint16)
    encoded = encode(image, 1, plain=True, model=model)
    torch.set_float32_matmul_precision(precision)
    try:
        np.testing.assert_array_equal(Decoder(device="cuda").decode(encoded), image)
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("options", [{"model": "global"}, {"matrix": "gaussian"}], ids=str)
def test_best_and_the_estimate_agree_with_the_cpu(small, options):
    encoded = encode(small[..., 1], "1/4", **options)
    cpu, cuda, again = (
        Decoder(device=device, best=True).check(encoded)[0] for device in ("cpu", "cuda", "cuda")
    )
    scores = [psnr(each.picture.pixels, small[..., 1]) for each in (cpu, cuda)]
    assert scores[1] == pytest.approx(scores[0], abs=0.3)
    assert cuda.estimated_psnr == pytest.approx(cpu.estimated_psnr, abs=0.5)
    np.testing.assert_array_equal(cuda.picture.pixels, again.picture.pixels)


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
        ModelConfig("global", widths=(32, 64, 96), blocks=2, peak_filters=True),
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
