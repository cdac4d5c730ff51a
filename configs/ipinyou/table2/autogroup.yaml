extends: common.yaml

model:
  name: autogroup
  sets: [14, 120, 160, 200, 240]
  temperature: 0.01
  structure_lr: 1000
  alternate: true
  hidden: [300, 300, 300]
