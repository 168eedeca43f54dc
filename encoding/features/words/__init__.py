"""Words as features."""
