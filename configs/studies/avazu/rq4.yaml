# The paper's Table 4, on Avazu. paper.yaml says which files to give.
extends: [paper.yaml, ../ablations.yaml]
