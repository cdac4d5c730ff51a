# The paper's Table 3, on Criteo. paper.yaml says which files to give.
extends: [paper.yaml, ../baselines.yaml]
