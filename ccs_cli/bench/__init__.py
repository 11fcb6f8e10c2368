"""Scoring methods on data sets (`ccs bench`) and on single images (`ccs compare`).

A method (methods.py) turns a Task into an Outcome. scoring.py turns that into a record, which is
one line of results (records.py). run.py does so for every data set, method and rate. The tables,
plots and figures are made from records alone, so saved records serve as well as fresh ones.
"""
