"""Shows which passes reach the library, by whatever way."""

import contextlib
from typing import Any, NamedTuple
from unittest import mock

from heedful import _native
from heedful._table import Arrays, Settings


class Pass(NamedTuple):
    name: str
    fields: dict[str, Any]  # the arrays and the settings that are not None


@contextlib.contextmanager
def recorded_passes():
    """Yields a list that gets each forward and backward pass that succeeds."""
    passes = []

    class Problem(_native.Problem):
        def __init__(self, arrays, settings, describe, places=None, transposed=False):
            super().__init__(arrays, settings, describe, places, transposed)
            names = Arrays._fields if places is None else [Arrays._fields[n] for n in (0, 1, 2, *places)]
            fields = dict(zip(names, arrays, strict=False)) | Settings(*settings)._asdict()
            self.fields = {name: value for name, value in fields.items() if value is not None}

        def forward(self, *arguments):
            result = super().forward(*arguments)
            passes.append(Pass("forward", self.fields))
            return result

        def backward(self, *arguments):
            result = super().backward(*arguments)
            passes.append(Pass("backward", self.fields))
            return result

    with mock.patch.object(_native, "Problem", Problem):
        yield passes
