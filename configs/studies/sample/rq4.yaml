# Table 4 at small sizes. paper.yaml has the command.
extends: [paper.yaml, ../ablations.yaml]

compare:
  seeds: 5
