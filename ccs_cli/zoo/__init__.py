"""Other networks, a file for each. The codec reaches them only through the table of models.

mrccsnet.py, csnet.py and rkccsnet.py are published networks, custom.py wraps a user's own, and
multirate.py and matrix_mrb.py are designs of ours that `adaptive` and the general decoder outdo.
"""
