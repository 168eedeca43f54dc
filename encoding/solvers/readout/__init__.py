"""Ridge on maps of features, through a Gaussian field that each channel finds for itself."""
