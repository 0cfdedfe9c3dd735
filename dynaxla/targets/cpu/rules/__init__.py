"""The forms that XLA:CPU needs in place of portable ones, by op family."""
