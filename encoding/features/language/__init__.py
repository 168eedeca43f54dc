"""Language models as features."""
