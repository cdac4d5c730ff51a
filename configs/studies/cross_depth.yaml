# RQ2: does deepening the cross layers, which evens out the dense and sparse widths, help?
#   xcrossnet compare CONFIG --study configs/studies/cross_depth.yaml --out DIR
compare:
  title: Cross depth and the balance index
  models: [xcrossnet]
  sweeps:
    model.cross_layers: [1, 2, 3, 4, 5, 6, 7, 8]
