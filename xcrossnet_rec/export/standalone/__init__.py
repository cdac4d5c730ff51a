"""Write `model.onnx`, which scores raw rows in bare ONNX Runtime and in Triton.

It repeats the encoder in ONNX operators for other programs. A bundle scores without it.
"""
