"""When a run takes over a folder, and what becomes of the run that was there."""

from collections.abc import Callable, Collection
from pathlib import Path

from . import folders


class Output:
    """The folders that one trainer writes in. Only the process that saves may call its methods.

    Attributes:
        sources: The models that the run reads, which are never replaced.
        overwrite: Delete an earlier run, which is otherwise moved to `_earlier` in its folder.
    """

    def __init__(self, sources: Callable[[], Collection[str]]) -> None:
        self.sources, self.overwrite = sources, False
        self._claimed: set[Path] = set()
        # Where training has started but not yet taken a step, and the checkpoint there that it resumed from.
        self._starting: tuple[Path, Path | None] | None = None

    def leaving(self, folder: Path) -> set[Path]:
        """The files that must go before this run writes in `folder`."""
        mine, after = folder.resolve() in self._claimed, None
        if self._starting and self._starting[0] == folder.resolve():
            resumed = self._starting[1]
            mine, after = mine or resumed is not None, folders.step_of(resumed) if resumed else -1
        if not mine:
            return folders.run_files(folder)
        # Later checkpoints belong to another history, and would be resumed in place of this one's.
        later = (path for path in folders.checkpoints_in(folder) if after is not None and folders.step_of(path) > after)
        return {file for path in later for file in folders.checkpoint_files(path)}

    def check(self, folder: Path, draft: Path) -> None:
        folders.require_no_source(folder, self.sources(), self.leaving(folder))
        folders.require_free(folder, draft)

    def start(self, folder: Path, resumed: Path | None, draft: Path, rotates: bool) -> None:
        """Refuse now what a save would refuse later. Nothing changes until `claim`."""
        inside = resumed is not None and folder.resolve() in (resumed.resolve().parent, resumed.parent.resolve())
        here = resumed if resumed is not None and inside and folders.step_of(resumed) >= 0 else None
        self._starting = folder.resolve(), here
        self.check(folder, draft)
        folders.require_no_other_checkpoints(folder, folders.step_of(here) if here else -1, rotates)

    def stop(self) -> None:
        """The run that was resumed is this one, even if it then took no step."""
        if self._starting and self._starting[1]:
            self._claimed.add(self._starting[0])
        self._starting = None

    def claim(self, folder: Path) -> None:
        if leaving := self.leaving(folder):
            folders.require_no_source(folder, self.sources(), leaving)
            folders.clear(folder, leaving, self.overwrite)
        self._claimed.add(folder.resolve())
        if self._starting and self._starting[0] == folder.resolve():
            self.stop()
