"""Draw effects.png, from the first block of code on its page."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent

if __name__ == "__main__":
    exec(re.findall(r"```python\n(.*?)```", (HERE.parent / "effects.md").read_text(), re.DOTALL)[0])
    plt.savefig(HERE / "effects.png", dpi=110)
