"""Time, files and devices. This package knows no model."""
