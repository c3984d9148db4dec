"""What `train.py`, `eval.py` and the studies share: flags in, a table or one clear error out."""

import argparse
import gc
import sys
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags, logging

from fsjax.errors import InputError, escape_control_characters, simplify_warnings

BAD_INPUT, INTERRUPTED = 2, 130  # Exit statuses.


def launch(
    work: Callable[[], str], given: flags.FlagValues, arguments: Sequence[str], summary: str | None
) -> None:
    """Parses `arguments` into the flags `given`, and prints what `work` returns."""
    if {"-h", "--help", "--helpshort", "--helpfull"} & set(arguments):
        described = (f"--{name}: {given[name].help}" for name in given if given[name].help)
        print(summary, "", *described, sep="\n")
        return
    simplify_warnings()
    gc.freeze()  # What the imports made lasts, and need not be searched for garbage again.
    run_reporting_errors(parse_flags, given, arguments)
    flags.FLAGS.mark_as_parsed()  # Orbax and Grain read flags of their own.
    # Orbax and JAX narrate every step, and Orbax logs from each thread what it then raises.
    logging.set_verbosity(logging.FATAL)
    print(run_reporting_errors(work))


def run_reporting_errors(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the function's result, or exits with one line for bad input or an interruption."""
    try:
        return function(*arguments)
    except (InputError, OSError, argparse.ArgumentError) as error:
        print(f"error: {escape_control_characters(error)}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        print("interrupted: run the same command to resume", file=sys.stderr)
        sys.exit(INTERRUPTED)


def parse_flags(given: flags.FlagValues, arguments: Sequence[str]) -> None:
    try:
        unexpected = given(["fsjax", *arguments])[1:]
    except KeyError as error:  # This is how ml_collections reports a field that does not exist.
        raise InputError(f"no such config field: {_to_one_line(error.args[0])}") from None
    except Exception as error:  # A config is a program, and may raise anything.
        raise InputError(_to_one_line(error)) from None
    if unexpected:
        raise InputError(f"unexpected argument {unexpected[0]}")


def _to_one_line(reason: object) -> str:
    return " ".join(str(reason).replace("\\n", " ").replace("\\'", "'").split())
