"""The page of `msccl view`."""

from dataclasses import dataclass, field
from html import escape

from ._files import StrPath, write


@dataclass(frozen=True)
class Page:
    """One page that works offline. A notebook shows it inline."""

    html: str = field(repr=False)
    height: int = 720
    """In a notebook, in pixels."""

    def save(self, path: StrPath) -> None:
        write(path, self.html)

    def _repr_html_(self) -> str:
        # The frame keeps the page's script and styles apart from the notebook's.
        return (
            f'<iframe sandbox="allow-scripts" width="100%" height="{self.height}" style="border: 0"'
            f' srcdoc="{escape(self.html)}"></iframe>'
        )
