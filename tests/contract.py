"""What every model must do, be it ours or a user's."""

import numpy as np
from conftest import psnr

from ccs_cli import Decoder, encode, load
from ccs_cli.codec.models import find_weights, load_network
from ccs_cli.codec.table import built_in_names
from ccs_cli.decoders.weights import Weights, write_weights


def assert_is_the_frozen_picture(decoded, linear, frozen):
    """A network's picture is the one that a release decoded, to within the rounding of other CPUs.

    The floor is set by the linear image, so a decoder that skipped the network would fail.
    """
    assert psnr(decoded, frozen) > psnr(linear, frozen) + 5


def keeps_the_contract(name, photo, tmp_path):
    weights, decoder = find_weights(name), Decoder(device="cpu")
    for image in (photo[100:101, 300:301], photo[100:117, 300:331, 1]):
        decoded = decoder.decode(load(encode(image, "1/16", model=name).to_bytes()))
        assert decoded.shape == image.shape
        assert psnr(decoded, image) > max(20, psnr(image.mean(), image) + 7)

    strip = photo[100:125, 150:430, 1]
    encoded = encode(strip, "1/16", model=name)
    whole, tiled = decoder.decode(encoded), Decoder(device="cpu", tile=160).decode(encoded)
    seams = np.abs(whole.astype(int) - tiled)
    # In 8-bit arithmetic, lone samples round otherwise.
    assert np.percentile(seams, 99.9) <= 2 and seams.max() <= 5
    assert abs(psnr(whole, strip) - psnr(tiled, strip)) < 0.02
    assert psnr(whole, strip) > psnr(strip.mean(), strip) + 7
    if name in built_in_names():  # a user's network need not be trained
        assert psnr(whole, strip) > psnr(Decoder(initial=True).decode(encoded), strip) + 1.5
    assert not decoder.parts(encoded)[1].network.training

    write_weights(tmp_path / "copy", weights.config, load_network(weights).export(), {}, "float32")
    copy = Weights.open(tmp_path / "copy")
    assert copy.operator == weights.operator
    assert psnr(Decoder(copy, device="cpu").decode(encoded), whole) > 60
