"""The signed implicit field of oriented samples, its octree, and marching cubes."""
