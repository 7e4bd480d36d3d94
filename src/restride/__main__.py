"""`python -m restride`."""

from restride._cli import main

if __name__ == "__main__":
    main()
