def tokenize() -> None:
    raise NotImplementedError
