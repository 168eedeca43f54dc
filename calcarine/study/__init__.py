"""Study files: what they may hold, and the runs and the Encoder that they describe."""
