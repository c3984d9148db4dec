"""How much the study runs: `full` is the paper's protocol, and `small` suits two CPU cores."""

from ml_collections import ConfigDict


def get_config(size: str = "small") -> ConfigDict:
    budget = ConfigDict(
        {
            "seeds": 10,  # For FewSOME and its untrained control on the ten-class sets.
            "costly_seeds": 10,  # For all other methods, and on the industrial sets.
            "test_limit": 0,  # A fixed subsample of each ten-class test set; 0 for all of it.
            "classes": (),  # Of the ten-class sets; () for all.
            "max_epochs": 0,  # Of FewSOME; 0 leaves its configs as they are.
            "shots": (2, 5, 10, 20, 30, 40, 50),
            "baseline_shots": (2, 5, 10, 20, 30, 40, 50),
            # Deep SVDD and DROCC get all of a class and their whole schedules, not FewSOME's shots.
            "whole_baselines": True,
            "draws": 10,  # Of the reference set, and of the anchor, in Figure 4.
            "tuning_seeds": 3,
            "grid": {
                "alpha": (0.01, 0.1, 0.5, 1.0),
                "learning_rate": (1e-7, 1e-6, 1e-5, 1e-4, 1e-3),
            },
            # The paper's other axes. Each point is a program of its own.
            "partners": (1, 2, 3),
            "embedding_sizes": (1024, 2048),
            "batch_sizes": (1, 8, 16, 30),
        }
    ).lock()
    if size == "small":
        budget.update(seeds=3, costly_seeds=2, test_limit=1000, tuning_seeds=1, max_epochs=6)
        budget.update(baseline_shots=(2, 10, 30), whole_baselines=False)
        budget.update(partners=(1,), embedding_sizes=(2048,), batch_sizes=(8,))
        budget.grid.update(alpha=(0.1, 1.0), learning_rate=(1e-6, 1e-5, 1e-4))
    elif size != "full":
        raise ValueError(f"the budget is {size!r}; it must be small or full")
    return budget


def described(budget: ConfigDict) -> str:
    tests = f"{budget.test_limit:,}" if budget.test_limit else "all"
    baselines = "all of a class" if budget.whole_baselines else "FewSOME's shots, for fewer epochs"
    epochs = f" FewSOME trains for at most {budget.max_epochs} epochs." if budget.max_epochs else ""
    return (
        f"Budget: {budget.seeds} seeds ({budget.costly_seeds} for the costlier runs), and {tests} "
        f"test images of the ten-class sets. Where the paper gives Deep SVDD and DROCC all of a "
        f"class, they train here on {baselines}.{epochs}"
    )
