class Packed:
    pass
