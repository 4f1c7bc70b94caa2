"""thinkroute's parser inside vLLM's and SGLang's own servers, under the parser name `thinkroute`.

Each engine calls its function here through an entry point, in every process and whatever its flags. So
nothing here may fail a server that doesn't name us. Only these modules import the engines.
"""

import sys
from importlib import import_module
from importlib.metadata import version

from thinkroute.router.plugins.host import NAME, EngineMismatch


def register_vllm() -> None:
    _register("vllm", tested="0.36.0")


def register_sglang() -> None:
    _register("sglang", tested="1.0.1")


def _register(engine: str, *, tested: str) -> None:
    try:
        import_module(f"{__name__}.{engine}").register()
    except (ImportError, EngineMismatch) as error:
        # The engines log a plug-in's exception and go on, and would then only say that the name is unknown.
        if any(argument.rpartition("=")[2] == NAME for argument in sys.argv[1:]):
            sys.exit(
                f"thinkroute's plug-in doesn't fit {engine} {version(engine)}: {error}. It is tested with "
                f"{engine} {tested}. Install that, or run `thinkroute serve` in front of this one."
            )
