"""Dinh et al. 2020: pFedMe's personal models, as logistic regressions on MNIST over 20 clients.

The figures are those of github.com/CharlieDinh/pFedMe.
"""

from reproductions import IDX_FILES, MNIST

FILES, SOURCE, ROUNDS, SEEDS = IDX_FILES, MNIST, 800, 1
PUBLISHED, TOLERANCE = {10: 0.9017, 100: 0.9328, 400: 0.9416, 800: 0.9454}, 0.015
