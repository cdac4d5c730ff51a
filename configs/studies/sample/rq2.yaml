# Figure 4 at small sizes. paper.yaml has the command.
extends: [paper.yaml, ../cross_depth.yaml]

compare:
  seeds: 2
