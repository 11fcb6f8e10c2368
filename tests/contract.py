"""What every model must do, be it ours or a user's."""

import numpy as np
from conftest import psnr

from ccs_cli import Decoder, encode, load
from ccs_cli.codec.models import find_weights, load_network
from ccs_cli.decoders.weights import Weights, write_weights


def keeps_the_contract(name, photo, tmp_path):
    weights, decoder = find_weights(name), Decoder(device="cpu")
    for image in (photo[100:101, 300:301], photo[100:117, 300:331, 1]):
        decoded = decoder.decode(load(encode(image, "1/16", model=name).to_bytes()))
        assert decoded.shape == image.shape and psnr(decoded, image) > 20

    strip = photo[100:125, 150:430, 1]
    encoded = encode(strip, "1/16", model=name)
    whole, tiled = decoder.decode(encoded), Decoder(device="cpu", tile=160).decode(encoded)
    assert (
        np.percentile(np.abs(whole.astype(int) - tiled), 99.9) <= 2
    )  # in 8 bits, lone samples round otherwise
    assert abs(psnr(whole, strip) - psnr(tiled, strip)) < 0.02
    assert psnr(whole, strip) > psnr(strip.mean(), strip) + 7
    assert not decoder.parts(encoded)[1].network.training

    write_weights(tmp_path / "copy", weights.config, load_network(weights).export(), {}, "float32")
    copy = Weights.open(tmp_path / "copy")
    assert copy.operator == weights.operator
    assert psnr(Decoder(copy, device="cpu").decode(encoded), whole) > 60
