"""Colour maps as evenly spaced RGB stops from 0 to 255. Imports only the standard library."""

type Colour = tuple[int, int, int]

GREY_COLOUR_STOPS: tuple[Colour, ...] = ((0, 0, 0), (255, 255, 255))
HEAT_COLOUR_STOPS: tuple[Colour, ...] = ((0, 0, 0), (60, 15, 105), (170, 45, 100), (240, 120, 35), (255, 245, 170))
