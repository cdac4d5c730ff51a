extends: common.yaml

model:
  name: ccpm
  kernel: 7
  maps: [128]
  hidden: [128, 128, 128]
