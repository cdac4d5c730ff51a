# RQ1: XCrossNet against the 17 baselines of its paper's Table 3, with training times.
#   xcrossnet compare CONFIG --study configs/studies/baselines.yaml --out DIR
compare:
  title: XCrossNet and its baselines
  models: [xcrossnet, lr, gbdt, fm, afm, ffm, ccpm, wide_deep, cross, dcn, fnn, deepfm, ipnn, pin,
           cin, xdeepfm, fgcnn, autogroup]
  seeds: 2
  finalist_seeds: 10  # XCrossNet, and the best baseline on validation
