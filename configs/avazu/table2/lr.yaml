extends: common.yaml

model:
  name: lr
