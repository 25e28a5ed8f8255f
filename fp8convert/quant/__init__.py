"""The arithmetic: recipes as data, and three back ends that give the same bytes."""
