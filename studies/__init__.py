"""The FewSOME paper's tables and figures, each as experiments for `train.py`'s machinery."""
