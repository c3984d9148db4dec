"""A bar over a population's runs, shown on a terminal if the work lasts."""

from tqdm import tqdm


class Progress(tqdm):
    def __init__(self, total: int, finished: int = 0) -> None:
        layout = "{l_bar}{bar}| {n:.1f}/{total} runs [{elapsed}<{remaining}]"
        super().__init__(
            total=total, initial=finished, bar_format=layout, disable=None, leave=False, delay=1
        )

    def show(self, finished: float) -> None:
        self.update(finished - self.n)
