"""The log-posterior: a term that holds the data, plus a log-prior."""
