"""For the API reference: set a docstring's `>>>` lines as code, which Markdown would quote."""

import re
from typing import Any

import griffe

EXAMPLE = re.compile(r"^( *)>>> .*(?:\n.+)*", re.MULTILINE)


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = obj.docstring.value.replace("  # doctest: +SKIP", "")
            obj.docstring.value = EXAMPLE.sub(r"\1```python\n\g<0>\n\1```", text)
