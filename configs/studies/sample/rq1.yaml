# Table 3 at small sizes. paper.yaml has the command.
extends: [paper.yaml, ../baselines.yaml]

compare:
  title: XCrossNet and its baselines on a Criteo sample
  seeds: 1
  finalist_seeds: 3
  settings:
    model.maps: [8, 8]
    model.micro_hidden: 8
    model.micro_outputs: 2
    model.sets: [16, 32, 32]
    model.leaves: 31
