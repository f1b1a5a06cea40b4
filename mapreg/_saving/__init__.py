"""What a pickle of a model holds."""
