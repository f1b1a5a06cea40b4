"""Checks of what users pass: arrays, frames, blocks of rows, weights and parameters."""
