"""The exceptions that dtmrecon raises. Each message names a cause and a remedy."""


class DtmreconError(Exception):
    """A failure that the user can act on. The CLI prints it without a traceback."""


class InputError(DtmreconError, ValueError):
    """An invalid file, array or option."""


class NoSurfaceError(InputError):
    """The cloud contains no surface, or the requested level set is empty."""


class OptionError(InputError):
    """An invalid named option or `--set` override. The CLI exits with status 2."""
