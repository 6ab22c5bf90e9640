"""pelton's kernels, their plain-torch references and their build."""
