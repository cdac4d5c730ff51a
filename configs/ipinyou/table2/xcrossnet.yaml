extends: common.yaml

model:
  name: xcrossnet
  dense_inputs: true
  product_size: 150
  cross_layers: 4  # inferred: the cell spans two data sets
  attention_size: 256  # inferred: the cell spans the three data sets
  hidden: [300, 300, 300]  # the depth is that of section 4.4
