"""The errors and warnings that users see."""


class MolbatchError(Exception):
    """A mistake in the input. The message names the file, record or field, and the way out."""


class MolbatchWarning(UserWarning):
    """Something was renamed, skipped or left out, and the work went on."""


class Interrupted(MolbatchError):
    """Work stopped for a reason outside the input, so what is staged is worth keeping."""


class MissingFieldError(MolbatchError, KeyError):
    """No molecule holds the field that was asked for."""

    # KeyError would print the message in quotes.
    __str__ = Exception.__str__


class OutOfRangeError(MolbatchError, IndexError):
    """An index points past the molecules or rows that there are."""


class StructureError(MolbatchError):
    """One structure of a batch is at fault. `geometry.structures.structure_error` makes it.

    Attributes:
        position: Its place in the batch, for callers that go on without it.
        number: What the message calls it, which is its place in the user's data.
    """

    def __init__(self, position: int, number: int, name: str | None, fault: str) -> None:
        super().__init__(position, number, name, fault)
        self.position, self.number, self.name, self.fault = position, number, name, fault

    def __str__(self) -> str:
        return f"Structure {self.number}{f' ({self.name})' if self.name else ''} {self.fault}"
