"""Define the errors that reach a user as one message, with no traceback."""

from xcrossnet_rec.terminal import printable_lines


class UserError(Exception):
    """The user can fix this. The message names the cause and the fix."""

    exit_status = 1

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class DamagedFile(UserError):
    """A file that this program stored is missing, cut short or changed."""


class Interrupted(UserError):
    """A signal stopped the work, after it was saved."""

    exit_status = 143


class ReportedElsewhere(UserError):
    """Every rank met this error, and rank 0 prints it."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.exit_status = getattr(error, "exit_status", 1)
