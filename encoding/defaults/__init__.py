"""The lags and the cleaning of a fit, where the user has given none."""
