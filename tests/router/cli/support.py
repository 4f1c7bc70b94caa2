"""Running the command in this process, since a new one costs a second."""

from unittest.mock import patch

import pytest

from thinkroute.router.cli import main


def run_here(capture, *arguments):
    """The exit status, or the message that the command exits with, then standard output and error."""
    with patch("sys.argv", ["thinkroute", *map(str, arguments)]), pytest.raises(SystemExit) as caught:
        main()
    return caught.value.code, *capture.readouterr()
