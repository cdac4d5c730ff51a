extends: common.yaml

model:
  name: autogroup
  sets: [15, 130, 170, 210, 250, 290]
  temperature: 0.01
  structure_lr: 10000
  alternate: true
  hidden: [1024, 512, 256]
