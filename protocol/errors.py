"""Failures of the service itself, as opposed to failures of a user's dataset."""


class ServiceError(ConnectionError):
    """The service cannot be used. The message names the cause and the way out."""


class UnreachableError(ServiceError):
    """Nothing answers at the address."""


class AuthenticationError(ServiceError):
    """The key is missing, malformed, or not the service's."""


class VersionError(ServiceError):
    """The two sides speak different versions of the wire protocol."""


class MalformedMessageError(ValueError):
    """Bytes that are not a message of this protocol version."""
