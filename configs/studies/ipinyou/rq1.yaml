# The paper's Table 3, on iPinYou. paper.yaml says which files to give.
extends: [paper.yaml, ../baselines.yaml]
