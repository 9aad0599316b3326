"""Getting tensors out of a live model without disturbing it."""
