from conformance.judges import judge


@judge("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
def any_values(trial):
    """These leave memory as they find it, so only shape and dtype are specified."""
