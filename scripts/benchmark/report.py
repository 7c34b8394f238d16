"""The results as a Markdown table and as a chart."""

import html
import math
import statistics
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from .case import Case, Target
from .run import Sample

HEADER = (
    "| Case | Work | Server | keepfs: s (CPU s, MiB) | Arvados's client | Speed | Target |\n"
    "|---|---|---|---|---|---|---|"
)


def median(samples: Sequence[Sample]) -> Sample:
    # Always a value that was measured, and of two the later to finish.
    return Sample(*map(statistics.median_high, zip(*map(astuple, samples))))


@dataclass(frozen=True)
class Result:
    case: Case
    server: str
    target: Target
    ours: Sample
    peer: Sample | None

    def speedup(self) -> float | None:
        return self.peer.seconds / self.ours.seconds if self.peer else None

    def speed(self) -> str:
        if self.peer is None:
            return ""
        return "over " * self.peer.is_unfinished + f"{self.speedup():.1f}x"

    def verdicts(self, earlier: Sequence["Result"]) -> list[tuple[str, bool]]:
        """Each target that the results so far can judge, and whether it is met."""
        target, ours, peer = self.target, self.ours, self.peer
        found = []
        if peer and target.speedup:
            found.append((f"{target.speedup:g}x", peer.seconds >= target.speedup * ours.seconds))
        if peer and peer.cpu_seconds and (limit := target.cpu_share):
            share = ours.cpu_seconds / peer.cpu_seconds
            found.append((f"{limit:.2f} of its CPU (is {share:.2f})", share <= limit))
        if peer and peer.peak_mib and (limit := target.memory_share):
            share = ours.peak_mib / peer.peak_mib
            found.append((f"{limit:.2f} of its memory (is {share:.2f})", share <= limit))
        if target.memory_mib:
            found.append((f"{target.memory_mib} MiB", ours.peak_mib <= target.memory_mib))
        if target.seconds:
            found.append((f"{target.seconds:.3g} s", ours.seconds <= target.seconds))
        if target.requests:
            found.append((f"{target.requests} requests", ours.requests <= target.requests))
        if limit := target.fetched:
            found.append((f"fetches {limit:g}x (is {ours.fetched:.2f})", ours.fetched <= limit))
        for base in (result for result in earlier if result.server == self.server):
            name, growth = base.case.name, ours.seconds / base.ours.seconds
            if target.scaled and name == target.scaled[0]:
                limit = target.scaled[1]
                found.append((f"{limit:g}x the time of `{name}` (is {growth:.1f})", growth <= limit))
            if target.outruns and name == target.outruns[0]:
                limit, gain = target.outruns[1], 1 / growth
                found.append((f"{limit:g}x the rate of `{name}` (is {gain:.1f})", gain >= limit))
        return found

    def row(self, earlier: Sequence["Result"]) -> str:
        verdicts = (text if met else f"**missed: {text}**" for text, met in self.verdicts(earlier))
        cells = [f"`{self.case.name}`", self.case.title, self.server, _figures(self.ours)]
        cells += [_figures(self.peer), self.speed(), "; ".join(verdicts)]
        return f"| {' | '.join(cells)} |"


def _figures(sample: Sample | None) -> str:
    if sample is None:
        return ""
    if sample.is_unfinished:
        return f"stopped at {sample.seconds:g}"
    memory = f", {sample.peak_mib:.0f}" if sample.peak_mib else ""
    requests = f", {sample.requests:.0f} requests" if sample.requests else ""
    return f"{sample.seconds:.3g} ({sample.cpu_seconds:.2f}{memory}){requests}"


def chart(results: Sequence[Result]) -> str:
    """An SVG with a bar for each speed-up, on a logarithmic scale, and a tick at its target."""
    bars = [(result, speedup) for result in results if (speedup := result.speedup())]
    left, span, step, top = 440, 400, 22, 50
    decades = max(1, math.ceil(math.log10(max(speedup for _, speedup in bars))))
    bottom = top + step * len(bars)

    def x(ratio: float) -> float:
        return round(left + span * max(0.0, math.log10(ratio)) / decades, 1)

    def text(at_x: float, at_y: int, words: str, anchor: str) -> str:
        return f'<text x="{at_x}" y="{at_y}" text-anchor="{anchor}">{html.escape(words)}</text>'

    shapes = ['<rect width="100%" height="100%" fill="white"/>']
    shapes.append(text(left, 18, "Times as fast as Arvados's client (a tick marks the target)", "start"))
    for ratio in (10**decade for decade in range(decades + 1)):
        shapes.append(f'<path d="M{x(ratio)} {top - 6}V{bottom}" stroke="#ccc"/>')
        shapes.append(text(x(ratio), top - 10, f"{ratio}x", "middle"))
    for y, (result, speedup) in zip(range(top, bottom, step), bars):
        colour, end = "#2b6cb0" if result.server == "keepfs" else "#90b4dd", x(speedup)
        shapes.append(f'<path d="M{left} {y + 8}H{end}" stroke="{colour}" stroke-width="16"/>')
        if result.target.speedup:
            shapes.append(f'<path d="M{x(result.target.speedup)} {y - 2}v20" stroke="black"/>')
            end = max(end, x(result.target.speedup))
        label = f"{result.case.title} ({result.server})".replace("`", "")
        shapes.append(text(left - 8, y + 13, label, "end"))
        shapes.append(text(end + 5, y + 13, result.speed(), "start"))
    size = f'width="{left + span + 90}" height="{bottom + 10}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *shapes, "</svg>\n"])
