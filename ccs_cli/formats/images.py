import numpy as np
from PIL import Image
def read_rgb(path):
    return np.array(Image.open(path).convert("RGB"))
