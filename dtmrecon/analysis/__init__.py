"""Analyses of clouds and meshes: topology, optimal transport, clustering and comparison."""
