def pad_collate() -> None:
    raise NotImplementedError
