"""Airborne lidar: ground classification and height fields."""
