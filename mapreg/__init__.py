"""Linear and logistic regression with priors, for scikit-learn."""
