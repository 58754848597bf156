"""`python -m tokengym` is the `tokengym` command."""

from tokengym.cli.main import main

if __name__ == "__main__":
    main()
