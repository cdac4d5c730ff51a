extends: common.yaml

model:
  name: fgcnn
  kernel: 7
  maps: [14, 16, 18, 20]
  new_maps: 3
  batch_norm: true
  norm: batch
  hidden: [4096, 2048, 1024, 512]
