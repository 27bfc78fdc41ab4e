import cleave


def joined(feeds):
    """All the samples of some feeds, as one plain list for each input."""
    samples = {}
    for feed in feeds:
        for name, value in feed.items():
            samples.setdefault(name, []).extend(value.tolist())
    return samples


def inferred(paths, **options):
    """All the samples of some data, unscaled, with the roles that are inferred for it."""
    return joined(cleave.Schema.infer(paths, **{"scaling": "none"} | options).dataset(paths))
