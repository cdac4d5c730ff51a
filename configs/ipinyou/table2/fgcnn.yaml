extends: common.yaml

model:
  name: fgcnn
  kernel: 3
  maps: [4, 6, 8]
  new_maps: 1
  batch_norm: true
  norm: batch
  hidden: [600, 600, 600]
