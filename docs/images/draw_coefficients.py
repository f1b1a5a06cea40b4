"""Run the code of docs/sign-constraints.md, and save the picture that it draws."""

import re
from pathlib import Path

HERE = Path(__file__).parent

page = {}
for block in re.findall(
    r"```python\n(.*?)```", (HERE / "../sign-constraints.md").read_text(), re.S
):
    exec(block, page)
page["ax"].figure.savefig(HERE / "coefficients.png", dpi=110)
