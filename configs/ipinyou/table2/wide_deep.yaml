extends: common.yaml

model:
  name: wide_deep
  hidden: [300, 300, 300]
