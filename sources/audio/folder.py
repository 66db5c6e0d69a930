class AudioFolder:
    pass
