"""Builds the API reference from the docstrings: python docs/api.py"""

import inspect
import re
import textwrap
from pathlib import Path

import fsjax
from fsjax import config, datasets, experiment, losses, training
from fsjax.estimators import BaseDetector
from fsjax.experiment.stored import StoredRun
from fsjax.monitoring import Monitor

PAGE = Path(__file__).with_suffix(".md")


def format_section(match):
    body = textwrap.dedent(match[2])
    if match[1] in ("Returns", "Raises"):
        return f"{match[1]}: {body}"
    return re.sub(r"(?m)^(\**\w+): ", r"- `\1`: ", body)


def to_markdown(docstring):
    """NumPy's and Google's sections become lists, and doctests become code."""
    docstring = re.sub(
        r"(?ms)^(Args|Attributes|Returns|Raises):\n(.*?)(?=\n\n|\Z)", format_section, docstring
    )
    text = re.sub(r"(.+)\n-{3,}\n", r"**\1**\n\n", docstring)
    text = re.sub(r"(?m)^([\w, ]+) : ", r"- `\1`: ", text)
    return re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text)


def format_entry(name, member, without=""):
    parameters = [
        one.name if one.default is one.empty else f"{one.name}={one.default!r}"
        for one in inspect.signature(member).parameters.values()
        if one.name != "self"
    ]
    text = to_markdown(inspect.getdoc(member).removesuffix(without).strip())
    return [f"### {name}", f"`{name}({', '.join(parameters)})`", text]


def format_methods(kind):
    functions = {name: one for name, one in vars(kind).items() if inspect.isfunction(one)}
    public = [name for name in functions if not name.startswith(("_", "set_"))]
    return [part for name in public for part in format_entry(name, functions[name])]


def build_page():
    shared = inspect.getdoc(BaseDetector)
    parts = ["# API reference", "`python docs/api.py` builds this page from the docstrings."]
    parts.append("## Estimators")
    for name in ("Detector", "FewSOME", "NeuTraLAD", "Estimator", "load", "Backbone"):
        parts += format_entry(f"fsjax.{name}", getattr(fsjax, name), shared)
    parts += ["### fsjax.InputError", inspect.getdoc(fsjax.InputError)]
    parts += ["## Every estimator", to_markdown(shared), *format_methods(BaseDetector)]
    parts += [
        "## Monitor",
        to_markdown(inspect.getdoc(Monitor)),
        *format_entry("update", Monitor.update),
    ]
    parts += [*format_entry("save", Monitor.save), "## Experiments"]
    for name in ("train", "evaluate", "load_run", "report", "save"):
        parts += format_entry(f"fsjax.experiment.{name}", getattr(experiment, name))
    parts += format_entry("StoredRun", StoredRun)
    parts += format_entry("fsjax.config.defaults", config.defaults)
    parts += format_entry("fsjax.datasets.from_arrays", datasets.from_arrays)
    parts.append("## Losses and training")
    for name in ("fewsome_loss", "fewsome_score", "deterministic_contrastive_loss"):
        parts += format_entry(f"fsjax.losses.{name}", getattr(losses, name))
    for name in ("TrainState", "create_train_state", "train_step", "score_examples"):
        parts += format_entry(f"fsjax.training.{name}", getattr(training, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
