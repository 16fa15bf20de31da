"""Many runs at once: a grid of settings, its ranking, and a scaling law."""
