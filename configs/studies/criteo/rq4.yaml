# The paper's Table 4, on Criteo. paper.yaml says which files to give.
extends: [paper.yaml, ../ablations.yaml]
