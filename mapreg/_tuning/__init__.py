"""The choice of a prior's strength by held-out rows: grids, the path along one, and its scores."""
