# The paper's Figures 5 and 6, on Avazu. paper.yaml says which files to give.
extends: [paper.yaml, ../hyperparameters.yaml]

compare:
  sweeps:
    model.hidden: [[700], [700, 700], [700, 700, 700], [700, 700, 700, 700],
                   [700, 700, 700, 700, 700]]
