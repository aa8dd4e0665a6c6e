"""The colours of classes and lines. A number has the same colour in every picture."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping

from .._core.text import clean
from .content import Colour

Legend = list[tuple[Colour, str]]

NOT_FINITE: Colour = (255, 0, 255)  # No class has a colour near this magenta.
NOT_FINITE_ENTRY = (NOT_FINITE, "NaN or infinite")
IGNORED_PIXELS: Colour = (200, 200, 200)
BLACK: Colour = (0, 0, 0)
WHITE: Colour = (255, 255, 255)

_COLOURS: tuple[Colour, ...] = (
    (150, 150, 150),
    (0, 200, 80),
    (255, 140, 0),
    (30, 120, 255),
    (235, 40, 40),
    (250, 225, 0),
    (0, 215, 225),
    (130, 70, 210),
    (150, 95, 45),
    (255, 170, 185),
    (170, 240, 110),
    (0, 115, 110),
    (175, 185, 255),
    (135, 0, 35),
    (120, 125, 0),
    (20, 30, 150),
    (255, 215, 160),
)
_GOLDEN_RATIO = 0.618034  # Its multiples spread evenly, so that neighbouring numbers get unlike hues.
_LAST_HUE = 0.75  # Magenta lies beyond it.


def colour_of(number: int) -> Colour:
    """Return the colour of a class, channel or line."""
    if 0 <= number < len(_COLOURS):
        return _COLOURS[number]
    hue = (number * _GOLDEN_RATIO) % 1 * _LAST_HUE
    red, green, blue = colorsys.hsv_to_rgb(hue, (0.9, 0.55)[number % 2], (1.0, 0.85, 0.7)[number % 3])
    return round(red * 255), round(green * 255), round(blue * 255)


def class_text(number: int, class_names: Mapping[int, str]) -> str:
    """Return a class's number, with its name if that is known."""
    if number in class_names:
        return f"{number} {clean(str(class_names[number]), 40)}"
    return str(number)
