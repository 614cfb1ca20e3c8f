"""The Newton-Schulz coefficients that libraries know by name. One name may differ between them."""

from collections.abc import Mapping, Sequence
from typing import Any

_USUAL = (3.4445, -4.775, 2.0315)
_QUINTIC = (
    (4.0848, -6.8946, 2.927),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
OPTAX = {"standard": _USUAL, "dion": _QUINTIC}
TIMM = {
    "original": _USUAL,
    "quintic": _QUINTIC,
    "polar_express": (
        (8.237312490495555, -23.157747414558198, 16.680568411445915),
        (4.082441999064835, -2.893047735332586, 0.5252849256975648),
        (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
        (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
        (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
        (1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
        (1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
        (1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
    ),
    "polar_express_safer": (
        (8.156554524902461, -22.48329292557795, 15.878769915207462),
        (4.0429299351667245, -2.808917465908704, 0.5000178451051299),
        (3.8916678022926563, -2.7724841532176825, 0.5060648178503389),
        (3.285753657755658, -2.3681294933425394, 0.46449024233003117),
        (2.3005307116270983, -1.6111665557258408, 0.3833374427545273),
        (1.8631210546382593, -1.2042160621002727, 0.3421879560523383),
        (1.8382572152247512, -1.1779263289537742, 0.3396513038637379),
        (1.8749999923301852, -1.2499999836060613, 0.374999991275876),
    ),
}
PADDLE = {
    "simple": _USUAL,
    "quintic": _QUINTIC,
    "polar_express": (
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.525),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.875, -1.25, 0.375),
    ),
    "aol": (
        (4.0098, -7.0585, 2.4635),
        (3.4585, -5.5479, 2.5959),
        (2.7573, -3.2939, 1.4254),
        (2.7215, -3.0494, 1.3169),
    ),
    "deepseekv4": (_USUAL,) * 8 + ((2.0, -1.5, 0.5),) * 2,
}


def rows_of(given: Any, named: Mapping[str, Any]) -> list[tuple[float, ...]]:
    """Return the rows of a table that is given by name, as one row, or in full."""
    table = named.get(given) if isinstance(given, str) else given
    if not table:
        raise ValueError(f"The coefficients must be rows or one of {list(named)}, not {given!r}.")
    return list(map(tuple, table if isinstance(table[0], Sequence) else [table]))


def table_options(rows: Sequence[tuple[float, ...]]) -> dict[str, Any]:
    """Return Muon's options for one iteration with each of these rows."""
    table = tuple(rows) if len(set(rows)) > 1 else next(iter(rows), _USUAL)
    return {"ns_coefficients": table, "ns_steps": len(rows)}
