class BucketSampler:
    pass
