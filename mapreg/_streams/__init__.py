"""Data that comes as blocks of rows, and what a stream keeps of the rows that it has seen."""
