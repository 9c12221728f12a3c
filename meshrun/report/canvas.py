"""Makes SVG figures in one style. Users' text in them is never read as markup or math."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999933")
GREY = "#8a8f98"
_STYLE = {
    "svg.fonttype": "none",  # Text that the browser draws, in any script.
    "text.parse_math": False,  # A dollar sign in a folder's name is no formula.
    "font.size": 9,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-5, 9),
    "legend.frameon": False,
}


def colour(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


@contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser has its own fonts.
        yield


def figure(width: float = 4.6, height: float = 2.7) -> Figure:
    return Figure((width, height), layout="constrained")


def svg(drawn: Figure) -> Markup:
    text = io.StringIO()
    drawn.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    # matplotlib has escaped the text inside. What precedes the element is for a file of its own.
    return Markup(re.sub(r"(?s)^.*?(?=<svg)", "", text.getvalue(), count=1))
