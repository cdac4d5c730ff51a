extends: common.yaml

model:
  name: fgcnn
  kernel: 9
  maps: [38, 40, 42, 44]
  new_maps: 3
  batch_norm: true
  norm: batch
  hidden: [4096, 2048]
