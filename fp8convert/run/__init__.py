"""Carries out a plan: strips through a kernel under a memory budget, then the commit."""
