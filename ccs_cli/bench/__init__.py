"""Scoring methods on data sets and single images."""
