"""What `summary` reports: rows of estimates, statistics of the fit, and notes."""
