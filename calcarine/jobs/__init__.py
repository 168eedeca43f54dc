"""What the commands do, from files to an output folder."""
