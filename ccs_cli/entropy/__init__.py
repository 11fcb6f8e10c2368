"""Lossless coders: arrays of integers in, bytes out."""
