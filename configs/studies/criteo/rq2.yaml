# The paper's Figure 4, on Criteo. paper.yaml says which files to give.
extends: [paper.yaml, ../cross_depth.yaml]
