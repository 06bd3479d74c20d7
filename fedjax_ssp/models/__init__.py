"""Flax modules, and one way to call any of them.

- For training, `factory.py` builds the module that `[model]` names, `network.py` gives it a functional form, `kinds.py`
  sorts its arrays, and `objective.py` adds the loss and the metrics.
- The built-in models are in `zoo.py` and `from_scratch.py`. The families of exact regressions are in `families/`.
- `pretrained.py` loads a published model (`weights.py`) into `transformers.py`, `decoder.py` or `vit.py`. They
  share `attention.py`, for which `fused_attention.py` has the kernels of GPUs and TPUs.
- After training, `trained.py` is the model that users get. It generates text with `writer.py`, and exports itself with
  `export.py` or `onnx_graph.py`.
"""
