"""The command line. Nothing slow is imported until the arguments are known."""

import contextlib
import gc
import importlib
import io
import sys
from collections.abc import Iterator, Sequence

from fsjax.cli.arguments import build_parser
from fsjax.errors import InputError, escape_control_characters, simplify_warnings

# Exit statuses. 2 is also argparse's.
SOME_UNREADABLE, BAD_INPUT, INTERRUPTED = 1, 2, 130
EXPERIMENT_COMMANDS = {"train": "train", "eval": "evaluate"}


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Spares the garbage collector what imports create, which saves a short run half a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in EXPERIMENT_COMMANDS:  # Their flags come from a config.
        commands = importlib.import_module("fsjax.experiment.commands")
        getattr(commands, EXPERIMENT_COMMANDS[arguments[0]])(arguments[1:])
        return 0
    options = vars(build_parser().parse_args(arguments))
    simplify_warnings()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a character of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with pause_garbage_collection():
            command = importlib.import_module(f"{__name__}.{options.pop('command')}")
        return SOME_UNREADABLE if command.run(**options) else 0
    except (InputError, OSError) as error:
        print(f"fsjax: error: {escape_control_characters(error)}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
