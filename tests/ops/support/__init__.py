"""Input generators, NumPy references and assertions shared by the op tests."""
