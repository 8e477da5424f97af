"""Rating prediction: the Bayesian baseline, Pearson user kNN and calibration."""
