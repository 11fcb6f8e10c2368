import numpy as np
import pytest
import torch

from ccs_cli.bench.metrics import ms_ssim, ssimulacra2


def flat(side, level):
    return np.full((side, side, 3), level, np.uint8)


def ramp(side):
    return np.broadcast_to(
        (np.arange(side) * 255 // (side - 1)).astype(np.uint8)[:, None], (side, side, 3)
    )


def noise(side):
    """Knuth's 64-bit congruential generator, from 42."""
    state, samples = 42, []
    for _ in range(3 * side * side):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        samples.append(state >> 33 & 255)
    return np.array(samples, np.uint8).reshape(side, side, 3)


# What the C++ program gives, as recorded in reference_data.rs of the GitHub repository
# imazen/ssimulacra2. On flat images, its float32 rounding moves the score.
@pytest.mark.parametrize(
    ("reference", "image", "published", "tolerance"),
    [
        (noise(64), flat(64, 128), -47.3357, 0.01),
        (ramp(64), flat(64, 128), -64.5687, 0.01),
        (flat(64, 128), flat(64, 178), -8.7594, 0.3),
        (flat(128, 128), flat(128, 148), 54.2788, 0.3),
        (flat(256, 128), flat(256, 178), -0.3909, 0.3),
        (noise(64), noise(64), 100, 0),
    ],
)
def test_ssimulacra2_gives_the_values_of_the_original_program(
    reference, image, published, tolerance
):
    assert ssimulacra2(reference, image) == pytest.approx(published, abs=tolerance)


def test_ms_ssim_gives_the_value_in_the_manual_of_torchmetrics():
    images = (
        255
        * torch.rand(3, 3, 256, 256, generator=torch.Generator().manual_seed(42))
        .permute(0, 2, 3, 1)
        .numpy()
    )
    assert np.mean([ms_ssim(image, 0.75 * image) for image in images]) == pytest.approx(
        0.9628, abs=1e-4
    )


@pytest.mark.parametrize(("metric", "least"), [(ms_ssim, 161), (ssimulacra2, 8)])
def test_grey_scores_as_its_rgb_and_a_small_image_has_no_score(photo, metric, least):
    grey = photo[:least, : least + 3, 1]
    coarse = grey & 0xF0
    assert metric(grey, coarse) == pytest.approx(
        metric(np.dstack([grey] * 3), np.dstack([coarse] * 3)), abs=1e-5
    )
    assert metric(grey, coarse) < metric(grey, grey) and metric(grey[1:], coarse[1:]) is None
