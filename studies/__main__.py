"""Regenerates the FewSOME paper's tables and figures. Run it again to resume.

python -m studies --budget=studies/budget.py:small --workdir=runs/study --industrial=DIR
"""

import runpy
import sys
from pathlib import Path

from absl import flags
from ml_collections import config_flags

from fsjax import backend, files
from fsjax.evaluation import tables
from fsjax.experiment.launch import launch
from studies import comparison, contamination, embeddings, references, shots, stop_loss, tuning
from studies.budget import described
from studies.contenders import CIFAR, CONFIG_NAMES, FASHION, INDUSTRIAL, MNIST
from studies.findings import TOLERANCE
from studies.lab import Lab

STUDIES = {
    module.__name__.removeprefix("studies."): module.run
    for module in (comparison, shots, contamination, stop_loss, references, embeddings, tuning)
}

BUDGET = config_flags.DEFINE_config_file("budget", "studies/budget.py:small", "Or ':full'.")
WORKDIR = flags.DEFINE_string("workdir", None, "For the experiments and pages.", required=True)
ONLY = flags.DEFINE_multi_enum("only", list(STUDIES), list(STUDIES), "A study; may be repeated.")
ALSO = flags.DEFINE_multi_string("also", [], "A config to put in Tables 1 to 4; may be repeated.")
SOURCES = {
    name: flags.DEFINE_string(key := CONFIG_NAMES[name], f"tfds:{key}", "Its source; '' skips it.")
    for name in (MNIST, CIFAR, FASHION)
} | {INDUSTRIAL: flags.DEFINE_string("industrial", "", "MVTec AD, or a folder in its layout.")}


def main() -> str:
    print(f"Devices: {backend.describe_devices()}", flush=True)
    directory, sources = Path(WORKDIR.value), {name: flag.value for name, flag in SOURCES.items()}
    guests = {Path(path).stem: runpy.run_path(path)["get_config"]() for path in ALSO.value}
    lab = Lab(BUDGET.value, sources, directory, guests)
    budget = described(lab.budget)
    page = [
        "# The paper's claims",
        budget,
        f"A figure counts as reproduced if ours is at most {TOLERANCE:g} points below it. Ours "
        "comes first. In the pages' tables, ± is the deviation over seeds, and the paper's figure "
        "is in brackets.",
        "A claim is undecided if it needs data, a budget or a method that this run lacks. A number "
        "beside it is the nearest thing that we did measure, and does not test the claim.",
    ]
    for name in ONLY.value:
        found = STUDIES[name](lab)
        found.write(directory, name, budget)
        lines = [[claim.text, claim.ours, claim.verdict] for claim in found.claims]
        page += [
            f"## [{found.title}]({name}.md)",
            tables.format_markdown(["Claim", "Ours", "Verdict"], lines),
        ]
    files.write_text(directory / "claims.md", text := "\n\n".join(page) + "\n")
    return text


if __name__ == "__main__":
    launch(main, flags.FLAGS, sys.argv[1:], __doc__)
