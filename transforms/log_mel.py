class LogMel:
    pass
