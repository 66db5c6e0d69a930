class VideoFolder:
    pass
