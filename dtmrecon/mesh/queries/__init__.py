"""Distance and intersection queries on triangle meshes."""
