"""Point classification codes of the LAS format."""

NEVER_CLASSIFIED, UNCLASSIFIED, GROUND, LOW_NOISE, HIGH_NOISE = 0, 1, 2, 7, 18
NOISE_CLASSES = (LOW_NOISE, HIGH_NOISE)
# Ground, model key points, water, road surface, and ignored ground next to a breakline.
TERRAIN_CLASSES = (GROUND, 8, 9, 11, 20)
