"""Measurements of speed, memory and robustness. Run them from the checkout, on a quiet machine."""
