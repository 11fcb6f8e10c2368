"""Bytes on disk: .ccs files, images and weights."""
