"""One target's fit: the mode, the scales that the evidence chooses, the likelihood's parameter."""
