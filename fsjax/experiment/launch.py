"""What `train.py`, `eval.py` and the studies share: flags in, a table or one clear error out."""

import gc
import sys
from collections.abc import Callable, Sequence

from absl import flags, logging

from fsjax.errors import InputError, simplify_warnings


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
    if unexpected := _parse_flags(given, arguments)[1:]:
        sys.exit(f"error: unexpected argument {unexpected[0]}")
    flags.FLAGS.mark_as_parsed()  # Orbax and Grain read flags of their own.
    # Orbax and JAX narrate every step, and Orbax logs from each thread what it then raises.
    logging.set_verbosity(logging.FATAL)
    try:
        print(work())
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted: run the same command to resume")


def _parse_flags(given: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    try:
        return given(["fsjax", *arguments])
    except KeyError as error:  # How ml_collections reports a field that does not exist.
        sys.exit(f"error: no such config field: {_to_one_line(error.args[0])}")
    except Exception as error:  # A config is a program, and may raise anything.
        sys.exit(f"error: {_to_one_line(error)}")


def _to_one_line(reason: object) -> str:
    return " ".join(str(reason).replace("\\n", " ").replace("\\'", "'").split())
