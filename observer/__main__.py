"""`python -m observer` is the `observer` command."""

from observer.cli import main

if __name__ == "__main__":
    main(prog_name="observer")
