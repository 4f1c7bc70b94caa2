"""Lets `python -m thinkroute.router.cli` run the `thinkroute` command."""

from thinkroute.router.cli import main

if __name__ == "__main__":
    main()
