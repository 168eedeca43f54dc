"""Which class a response follows."""
