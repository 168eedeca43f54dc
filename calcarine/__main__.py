"""`python -m calcarine` is the `calcarine` command."""

from calcarine.cli import main

if __name__ == "__main__":
    main()
