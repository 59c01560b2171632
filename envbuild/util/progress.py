"""How the pipeline says what it is doing. Only the CLI prints."""


class Progress:
    """Receives progress and shows nothing. Subclass it to show something."""

    def step(self, title: str) -> None:
        """A step begins, which ends the one before."""

    def downloaded(self, name: str, done: int, total: int) -> None:
        """The file ``name`` has arrived: ``done`` of the step's ``total`` bytes are there."""

    def detail(self, text: str) -> None:
        """What the current step is busy with. The next call replaces it."""

    def note(self, text: str) -> None:
        """Something that the user should know, but that stops nothing."""

    def pause(self) -> None:
        """The step has ended, and something else wants the terminal."""


SILENT = Progress()


def human_size(size: float) -> str:
    """Bytes as people say them: ``3.1 GB``, ``24 MB``."""
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
