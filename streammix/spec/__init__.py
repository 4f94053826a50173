"""What a mix is asked to be, and the plan that follows from it. Nothing here needs torch.

`Mix`, mix files and the commands all take the same three steps:

1. `MixSpec` (mix_spec.py) holds the options, and refuses wrong ones.
2. `build_plan` (planning.py) holds them against the sources' stages, and makes the `MixPlan`.
3. `decide_counting` (counting.py) looks at the listed shards, and tells which sources are counted.
"""
