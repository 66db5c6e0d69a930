class Tokens:
    pass
