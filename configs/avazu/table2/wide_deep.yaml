extends: common.yaml

model:
  name: wide_deep
  hidden: [700, 700, 700, 700, 700]
