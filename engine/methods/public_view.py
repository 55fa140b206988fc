"""Shows a plug-in's rule only the documented members of its input."""

from typing import Any


class PublicView:
    """`x` as the class `kind` declares it. The rest of it is the runtime's, such as unrotated queries."""

    def __init__(self, x: object, kind: type) -> None:
        self._x, self._kind = x, kind

    def __dir__(self) -> list[str]:
        return [name for name in (*self._kind.__annotations__, *vars(self._kind)) if not name.startswith("_")]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `copy` asks for such names before `_x` is set
            raise AttributeError(name)
        if name not in dir(self):
            raise AttributeError(f"{self._kind.__name__} has no '{name}'; it has {', '.join(dir(self))}")
        return getattr(self._x, name)
