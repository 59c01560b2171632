"""The interface through which the pipeline reports its progress. Only the CLI prints."""


class Progress:
    """The base class for progress displays. Its methods do nothing until they are overridden."""

    def step(self, title: str) -> None:
        """Report that a step begins. This ends the previous step."""

    def downloaded(self, name: str, done: int, total: int) -> None:
        """Report that the file ``name`` was downloaded.

        ``done`` counts the bytes of all files downloaded so far, out of ``total`` bytes.
        """

    def detail(self, text: str) -> None:
        """Report what the current step is doing. The next call replaces the text."""

    def activity(self, text: str) -> None:
        """Report as ``detail`` does, for a slow step that has no other sign of progress."""
        self.detail(text)

    def note(self, text: str) -> None:
        """Report something that the user should know, but that is not an error."""

    def pause(self) -> None:
        """End the current step, so that something else can write to the terminal."""


SILENT = Progress()


def human_size(size: float) -> str:
    """Return a number of bytes as text, such as ``3.1 GB`` or ``24 MB``."""
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    if size >= 1e6:
        return f"{size / 1e6:.0f} MB"
    return f"{size / 1e3:.0f} kB"
