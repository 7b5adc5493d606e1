"""Telling what the columns of a CSV file hold, from its header or from their number."""

import logging
import re
from pathlib import Path

from jaxdet.errors import UserError, first_few

log = logging.getLogger(__name__)

# What each column may be headed, in lower case and without punctuation, the surest first.
_HEADINGS = {
    "file": "filename file imagename imagefile imagepath filepath path imgname imgpath image img "
    "imageid frame",
    "class": "class classname label labelname category categoryname classid categoryid "
    "classes labels cls type tag",
    "score": "score scores confidence conf",
    "split": "split subset set",
    "x1": "xmin x1 minx left xtl bboxxmin bboxx bboxleft boxx x",
    "y1": "ymin y1 miny top ytl bboxymin bboxy bboxtop boxy y",
    "x2": "xmax x2 maxx right xbr bboxxmax",
    "y2": "ymax y2 maxy bottom ybr bboxymax",
    "w": "bboxwidth bboxw boxwidth boxw w",
    "h": "bboxheight bboxh boxheight boxh h",
    "width": "imagewidth imgwidth",
    "height": "imageheight imgheight",
    "difficult": "difficult isdifficult ignore",
    "crowd": "iscrowd crowd",
}
# Without a header: keras-retinanet's columns, the same with the class first, the TF API's,
# SKU-110K's, and those of one class.
LAYOUTS = [
    ("file", "x1", "y1", "x2", "y2", "class"),
    ("file", "class", "x1", "y1", "x2", "y2"),
    ("file", "width", "height", "class", "x1", "y1", "x2", "y2"),
    ("file", "x1", "y1", "x2", "y2", "class", "width", "height"),
    ("file", "x1", "y1", "x2", "y2"),
]
Line = tuple[int, list[str]]  # Its number, and its cells.
Columns = dict[str, int]


def columns_of(cells: list[str]) -> Columns | None:
    """`name` is the file's if nothing else is; `width` is the box's if nothing else could be."""
    places = {re.sub(r"[\W_]", "", cell.casefold()): place for place, cell in enumerate(cells)}

    def take(column: str, headings: str) -> None:
        if found := [heading for heading in headings.split() if heading in places]:
            columns.setdefault(column, places.pop(found[0]))

    columns: Columns = {}
    for column, headings in _HEADINGS.items():
        take(column, headings)
    take("class" if "file" in columns else "file", "name")
    unread = [cells[place] for heading, place in places.items() if heading != "width"]
    has_other_width = any(re.search(r"(?i)(width|[\W_]w)$", heading) for heading in unread)
    is_of_image = "x2" in columns or "w" in columns or has_other_width
    take("width" if is_of_image else "w", "width")
    take("height" if is_of_image else "h", "height")
    ends = {"x2", "y2"} <= columns.keys() or {"w", "h"} <= columns.keys()
    return columns if ends and {"file", "x1", "y1"} <= columns.keys() else None


def width_of(cells: list[str]) -> int:
    """Without the empty cells at the end, with which spreadsheets pad a row."""
    return 1 + max(place for place, cell in enumerate(cells) if cell)


def has_scores(body: list[Line], columns: Columns) -> bool:
    place = columns.get("score")
    return place is not None and any("".join(c[place : place + 1]).startswith("0") for _, c in body)


def refuse_unheaded(path: Path, header: list[str], body: list[Line]) -> None:
    """More cells than headings: something holds the delimiter, and the columns have slipped."""
    width = width_of(header)
    for number, cells in body:
        if any(cells[width:]):
            raise UserError(
                f"{path}, line {number}: it has more cells than the header's {width}.\n"
                "Put quotes around a value that holds a comma, and write decimals with a point."
            )


def refuse_unknown_class(path: Path, header: list[str], body: list[Line], columns: Columns) -> None:
    """With no class column all is one class, unless another column looks as if it were that."""
    if "class" in columns:
        return
    unread = {
        place: cell for place, cell in enumerate(header) if cell and place not in columns.values()
    }
    for place, heading in unread.items():
        if any(cells[place][:1].isalpha() for _, cells in body if place < len(cells)):
            raise UserError(
                f"{path} has no class column, and '{heading}' is not known.\n"
                "If that holds the classes, head it class; if there is only one class, remove it."
            )
    if unread:
        listed = first_few([*unread.values()])
        log.warning("%s has no class column, so all is one class. Not read: %s", path, listed)
