"""The one way from data to a verdict, which every front end takes.

source -> modality.encode -> apply(params, batch) -> Model.inspect
                             features, method and calibration, compiled as one
"""
