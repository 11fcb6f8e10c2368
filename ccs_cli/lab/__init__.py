"""A laboratory's readings: importing and exporting them, and acquiring them live.

Imported readings flow one way, and `importing.py` leads them through these steps:

1. `arranging.py` lists the ways in which an array may hold frames, blocks and patterns.
2. `conventions.py` chooses among those, and among the ways of showing the patterns.
3. `corrections.py` removes a missed trigger, bad readings, and the faults of `light.py`.
4. `noise.py` gives each reading its sigma.
5. `storing.py` turns them into pages.

Steps 2 and 3 ask `structure.py` whether readings show a picture, which `rig.py` draws for them.
None of this needs torch.

`reconstructing.py` imports and decodes in one call. It hands operators that are too large for a
matrix to `matrix_free.py`.
"""
