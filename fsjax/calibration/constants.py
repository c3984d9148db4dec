"""The constants that affect calibration, each with how it was chosen."""

# Held-out scores for a method that trains. Enough for a p-value of 0.0005, the lowest rate allowed.
MAX_HELD_OUT = 2000
# From this many independent examples, one fold of five has the 100 scores that a 1% rate needs.
MIN_SINGLE_FOLD_EXAMPLES = 500
# Held-out images whose heatmaps set the scale. More would cost time and change it little.
HEATMAP_SAMPLE_SIZE = 20

# A score is an outlier if score / q80 > max((q80 / median) ** exponent, MIN_OUTLIER_RATIO), with
# the exponent from the modality. Tuned on ADBench and the industrial sets with planted anomalies.
MIN_OUTLIER_RATIO = 1.3
# With fewer finite scores, those quantiles are too noisy, and no outliers are reported.
MIN_SCORE_COUNT = 10
# Outliers may be this share of the false-alarm rate. Below 1, they alone cannot exceed the rate.
MAX_OUTLIER_RATE_RATIO = 0.8
# A threshold chosen from known anomalies flags at most this share of normal examples, unless the
# model's rate is higher. A judgement: no line or review queue can use more.
MAX_SELECTED_FALSE_ALARM_RATE = 0.1
# In an audit, copies of one example that make up more than this share are a normal state, such as
# idling, however far from the rest. Above most data sets' share of anomalies.
MAX_REPEATED_SHARE = 0.15
