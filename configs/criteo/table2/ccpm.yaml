extends: common.yaml

model:
  name: ccpm
  kernel: 7
  maps: [256]
  hidden: [256, 256, 256]
