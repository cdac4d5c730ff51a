extends: common.yaml

model:
  name: autogroup
  sets: [35, 390, 300, 500, 450, 150]
  temperature: 0.1
  structure_lr: 10
  alternate: true
  hidden: [1024, 512, 256]
