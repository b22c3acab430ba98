"""Chart geometry in percent. The Content-Security-Policy forbids inline styles, so SVG attributes carry it."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Final, NamedTuple

_TICK_STEPS: Final = tuple(map(Decimal, ("1", "2", "2.5", "5", "10")))
_MAX_GRID_LINES: Final = 4
_MIN_VISIBLE_PERCENT: Final = Decimal("0.8")


class BarChart(NamedTuple):
    ticks: list[Decimal]  # Descending to zero.
    heights: list[Decimal]


def compute_percent(value: Decimal | str, total: Decimal | str) -> Decimal:
    """Return `value` as a percentage of `total`, clamped so that a nonzero value stays visible."""
    value, total = Decimal(value), Decimal(total)
    if not value or not total:
        return Decimal(0)
    return round(min(max(100 * value / total, _MIN_VISIBLE_PERCENT), Decimal(100)), 2)


def build_bar_chart(values: Sequence[Decimal]) -> BarChart:
    maximum = max(values, default=Decimal(0)) or Decimal(1)
    min_step = maximum / _MAX_GRID_LINES
    step = next(step for step in (factor.scaleb(min_step.adjusted()) for factor in _TICK_STEPS) if step >= min_step)
    line_count = next(count for count in range(1, _MAX_GRID_LINES + 2) if count * step >= maximum)
    ticks = [step * count for count in range(line_count, -1, -1)]
    return BarChart(ticks, [compute_percent(value, ticks[0]) for value in values])
