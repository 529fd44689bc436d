"""The examples of the manual."""

import re
from pathlib import Path


def check_examples(job):
    manual = (Path(__file__).parents[3] / "docs/python-groups.md").read_text()
    first, *others = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    # The job has chosen its device and joined its peers already.
    first, removed = re.subn(r"(torch\.cuda\.set_device|dist\.init_process_group).*", "", first)
    assert removed == 2 and others
    exec("\n".join([first, *others]), {})
