"""The distance to a measure (DTM): at query points, on grids and in a narrow band."""
