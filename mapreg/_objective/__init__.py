"""The log-posterior: a log-likelihood that holds the data, and a penalty."""
