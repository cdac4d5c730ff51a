extends: common.yaml

model:
  name: fm
