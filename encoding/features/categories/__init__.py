"""Categories as features."""
