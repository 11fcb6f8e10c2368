import tracemalloc

import numpy as np

from ccs_cli import encode


def test_a_wide_image_takes_no_more_memory_than_a_tall_one(photo):
    def peak(image):
        tracemalloc.start()
        try:
            encode(image, "1/16", model="multirate")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    wide = np.tile(photo[:128, :, 1], 24)
    peak(wide[:, :16])  # loads the operator
    assert peak(wide) < 1.3 * peak(wide.T.copy())
