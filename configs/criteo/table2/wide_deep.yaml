extends: common.yaml

model:
  name: wide_deep
  hidden: [400, 400, 400]
