"""From data and beliefs to estimates and their uncertainty."""
