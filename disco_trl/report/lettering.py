"""Users' names in figures. Matplotlib's own font lacks many scripts, and would draw boxes for them."""

from collections.abc import Iterable

from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

from ..ebm.describing import shortened

_OWN_FONT = "DejaVu Sans"


class Lettering:
    """Finds installed fonts for these names. A name that still cannot be drawn becomes a number, explained in `key`."""

    def __init__(self, names: Iterable[str]) -> None:
        self.families: list[str] = []
        self._missing = {character for name in names for character in "".join(name.split())}
        self._numbers: dict[str, int] = {}
        installed = {font.name for font in fontManager.ttflist if not font.name.startswith("Last Resort")}
        for family in (_OWN_FONT, *sorted(installed, key=lambda name: ("Sans" not in name, name))):
            font = get_font(findfont(FontProperties(family=[family])))
            found = {character for character in self._missing if font.get_char_index(ord(character))}
            self.families += [family] * bool(found or not self.families)
            self._missing -= found
            if not self._missing:
                break

    def __call__(self, name: str, most: int = 40) -> str:
        name = shortened(" ".join(name.split()), most)
        if self._missing.isdisjoint(name):
            return name
        return f"[{self._numbers.setdefault(name, len(self._numbers) + 1)}]"

    def key(self) -> str:
        """For the numbers given since the last call."""
        numbers, self._numbers = self._numbers, {}
        return "  ".join(f"[{number}] {name}" for name, number in numbers.items())
