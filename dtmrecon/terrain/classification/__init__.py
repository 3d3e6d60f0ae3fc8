"""Classification of airborne lidar into ground and noise. `ground` lists the steps."""
