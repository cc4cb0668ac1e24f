"""Reads a report as a person would: by what its canvases were given to draw, its pixels and its tooltips."""

import csv
import io
import re

from tests.support.commands import stdout as command

# Notes each path that is stroked and each text, on its canvas.
_RECORDER = """
const { lineTo } = Path2D.prototype, { stroke } = CanvasRenderingContext2D.prototype;
Path2D.prototype.lineTo = function (x, y) { (this.corners ??= []).push([x, y]); lineTo.call(this, x, y); };
CanvasRenderingContext2D.prototype.stroke = function (...given) {
  if (given[0]?.corners) (this.canvas.strokes ??= []).push({ colour: this.strokeStyle, corners: given[0].corners });
  stroke.apply(this, given);
};
const { fillText } = CanvasRenderingContext2D.prototype;
CanvasRenderingContext2D.prototype.fillText = function (...given) {
  (this.canvas.texts ??= []).push(given);
  fillText.apply(this, given);
};
"""
_STROKES = """(node, label) => {
  const { view, log, lineChart: { plot, low, high, lines } } = cards.get(node), { bbox, ctx } = plot;
  const sample = Object.assign(document.createElement("canvas").getContext("2d"), {
    strokeStyle: lines.find((line) => line.label === label).stroke,
  });
  const value = (y) => (low * (y - bbox.top)) / bbox.height + high * (1 - (y - bbox.top) / bbox.height);
  const place = (x) => Number((view[0] + ((x - bbox.left) / bbox.width) * (view[1] - view[0])).toFixed(6));
  return (ctx.canvas.strokes ?? []).filter(({ colour }) => colour === sample.strokeStyle)
    .map(({ corners }) => corners.map(([x, y]) => [place(x), log ? 10 ** value(y) : value(y)]));
}"""
_PIXELS = """(node, [which, left, right, top, bottom]) => {
  const { ctx, bbox } = cards.get(node).plots[which], size = (from, to, whole) => Math.max((to - from) * whole, 1);
  const box = [bbox.left + left * bbox.width, bbox.top + top * bbox.height];
  return [...ctx.getImageData(...box, size(left, right, bbox.width), size(top, bottom, bbox.height)).data];
}"""


def record_drawing(page):
    page.add_init_script(_RECORDER)
    return page


def open_report(page, run):
    command("report", run)
    record_drawing(page).goto((run / "report.html").as_uri())
    return page


def exported(run, key, rank, attempt=1):
    """What `trackmerge export` gives: the values by step, or for a sample by Unix time."""
    rows = csv.DictReader(io.StringIO(command("export", run, "-k", key, "-r", rank)))
    own = [row for row in rows if row["attempt"] == str(attempt)]
    return {float(row["step"] or row["time"]): float(row["value"]) for row in own}


def numbers(text):
    return [float(each) for each in re.findall(r"-?\d[\d.]*(?:e[-+]?\d+)?", text.replace(",", ""))]


class Chart:
    def __init__(self, page, title):
        self.page = page
        self.node = page.locator(".card").filter(has=page.get_by_role("heading", name=title, exact=True))
        self.node.evaluate("(node) => node.scrollIntoView()")
        self.node.locator("canvas").first.wait_for()

    def get(self, expression):
        """Once the page has drawn what it has been asked to."""
        self.page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return self.node.evaluate(f"(node) => cards.get(node).{expression}")

    @property
    def note(self):
        return "".join(self.node.locator(".odd").all_inner_texts())

    @property
    def legend(self):
        self.get("view")
        return self.node.locator(".legend button").all_inner_texts()

    def strokes(self, label):
        """The corners of each unbroken part of a line, in the units of the axes."""
        return [list(map(tuple, corners)) for corners in self.node.evaluate(_STROKES, label)]

    def signs(self):
        """The places on the x axis of each sign that stands for a value which cannot be drawn."""
        (low, high), box, found = self.get("view"), self.get("lineChart.plot.bbox"), {}
        for text, x, _ in self.get("lineChart.plot.ctx.canvas.texts"):
            if text in ("✕", "▲", "▼"):
                found.setdefault(text, []).append(
                    round(low + (x - box["left"]) / box["width"] * (high - low), 3)
                )
        return found

    def across(self, x):
        low, high = self.get("view")
        return (x - low) / (high - low)

    def down(self, value):
        return 1 - self.get(f"lineChart.share({value})")

    def pixels(self, xs, rows, *, heat):
        """Between two places on the x axis, and two shares of the height."""
        data = self.node.evaluate(_PIXELS, [int(heat), *map(self.across, xs), *rows])
        return [data[at : at + 4] for at in range(0, len(data), 4)]

    def ink(self, xs, rows=(0, 1), *, heat=False):
        """How far the strongest pixel is from white, from 0 to 1. The grid's lines are under 0.1."""
        return max((255 - min(rgb)) * alpha for *rgb, alpha in self.pixels(xs, rows, heat=heat)) / 255**2

    def red(self, xs, rank, ranks):
        """How much of a rank's row in the heat map is deep red."""
        row = self.pixels(xs, [(rank + 0.5) / ranks] * 2, heat=True)
        return sum(red > blue + 90 for red, _, blue, _ in row) / len(row)

    def spot(self, x, down=0.5, *, heat=False):
        across, box = self.across(x), self.node.locator(".u-over").nth(int(heat)).bounding_box()
        return box["x"] + box["width"] * across, box["y"] + box["height"] * down

    def hover(self, x, down=0.5, *, heat=False):
        self.page.mouse.move(*self.spot(x, down, heat=heat))
        return self.tip()

    def tip(self):
        return self.page.locator("#tip:visible > div").all_inner_texts()


def said(tip, who):
    """The numbers after the first mention of someone in a tooltip."""
    return numbers(next(line for line in tip if line.startswith(f"{who}:")).partition(":")[2])
