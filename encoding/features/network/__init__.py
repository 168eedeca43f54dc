"""Vision networks as features."""
