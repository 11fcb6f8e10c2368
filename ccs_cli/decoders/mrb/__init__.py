"""Our own decoders: stacks of Measurements Reuse Blocks (MRBs) on one driver."""
