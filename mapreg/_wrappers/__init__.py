"""Functions of a fitted model that see through Pipelines and searches."""
