# The paper's Figures 5 and 6, on Criteo. paper.yaml says which files to give.
extends: [paper.yaml, ../hyperparameters.yaml]
