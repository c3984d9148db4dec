"""The parameters of each estimator, and the recipe that they make of some data.

They import no scikit-learn, so that the command line need not wait for it.
"""
