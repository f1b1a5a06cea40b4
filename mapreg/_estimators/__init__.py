"""The scikit-learn estimators: they check input, translate parameters and publish attributes."""
