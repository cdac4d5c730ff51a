"""The errors that reach a user as one message, with no traceback."""


class UserError(Exception):
    """Something the user can mend. The message names the cause and the fix."""

    exit_status = 1
