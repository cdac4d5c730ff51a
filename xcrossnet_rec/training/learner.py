from xcrossnet_rec.training.engine import Engine

Learner = Engine
